"""Most of these tests share a running cluster, since starting one takes longer than they do."""

import dask
import pytest
from distributed import Client, LocalCluster
from prefect import flow

from prefect_hpcdask import HPCDaskTaskRunner
from tests.support.runs import Run


def local_cluster(**kwargs):
    with dask.config.set({"distributed.worker.profile.enabled": False}):
        return LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **kwargs)


@pytest.fixture(scope="module")
def two_workers():
    shape = {"threads_per_worker": 1, "memory_limit": "1GB", "resources": {"disk": 1}}
    # Or Dask closes a nanny for good, if its worker is away 15 s after any earlier death.
    patient = {"distributed.deploy.lost-worker-timeout": "1h"}
    with dask.config.set(patient), local_cluster(n_workers=2, **shape) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def one_worker():
    with local_cluster(n_workers=1, threads_per_worker=1) as cluster:
        yield cluster


@pytest.fixture
def dask_client(two_workers):
    with Client(two_workers, set_as_default=False) as client:
        yield client


@pytest.fixture
def runner(api, two_workers):
    def make(**arguments):
        return HPCDaskTaskRunner(address=two_workers.scheduler_address, **{"gate": 2, **arguments})

    return make


@pytest.fixture
def run(api, request):
    """`run(body)` calls it as a flow on the two workers, or on `runner=`."""

    def run(body, *args, runner=None, flow_options=None, **arguments):
        runner = runner or request.getfixturevalue("runner")(**arguments)
        as_flow = flow(body, task_runner=runner, **flow_options or {})
        return Run(api, as_flow(*args, return_state=True))

    return run
