"""For tests of settings: a machine with no sources but those that the test writes."""

import os
from pathlib import Path

import dask.config
import pytest

from prefect_hpcdask import SettingsError
from prefect_hpcdask.settings.arguments import RunnerArguments
from prefect_hpcdask.settings.resolve import resolve

SAMPLES = Path(__file__).parents[1] / "settings" / "samples"
JOB = {"cores": 2, "processes": 2, "memory": "4GB"}


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in [name for name in os.environ if name.startswith("PREFECT_HPCDASK_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def site_file(tmp_path, monkeypatch):
    """Installs a jobqueue.yaml, which Dask itself then reads."""
    import dask_jobqueue  # noqa: F401  (registers its defaults)

    def install(text):
        write("dask/jobqueue.yaml", text)
        monkeypatch.setattr(dask.config, "paths", [str(tmp_path / "dask")])
        dask.config.refresh(paths=dask.config.paths)

    before = dict(dask.config.config)
    yield install
    dask.config.config.clear()
    dask.config.config.update(before)


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def resolved(**arguments):
    return resolve(RunnerArguments(**arguments))


def batch(backend="slurm", /, *, arguments=None, **kwargs):
    """The default pool of a small job with these keywords added."""
    kwargs = JOB | ({"disk": "1GB"} if backend == "htcondor" else {}) | kwargs
    return resolved(cluster_class=backend, cluster_kwargs=kwargs, **arguments or {}).default_pool


def refusal(call=resolved, /, *args, **kwargs):
    with pytest.raises(SettingsError) as caught:
        call(*args, **kwargs)
    return str(caught.value)
