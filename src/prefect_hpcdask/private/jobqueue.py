"""What we take from a dask-jobqueue class without starting it: header, prologue and commands."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dask_jobqueue.core import JobQueueCluster

# JobQueueCluster keeps these for itself.
_CLUSTER_KEYWORDS = frozenset(
    {
        *("n_workers", "job_cls", "loop", "security", "shared_temp_directory", "silence_logs"),
        *("name", "asynchronous", "dashboard_address", "host", "scheduler_options"),
        *("scheduler_cls", "protocol", "interface"),
    }
)
_NOTHING = "\0"


@dataclass(frozen=True)
class JobTemplate:
    header: tuple[str, ...]
    extra_directives: Any  # a list, or a mapping on HTCondor
    prologue: tuple[str, ...]
    shebang: str
    submit_command: tuple[str, ...]
    cancel_command: tuple[str, ...]
    job_id_pattern: str


class _Reached(Exception):
    pass


class _Recorder(JobQueueCluster):  # type: ignore[misc]
    def __init__(self, n_workers: int = 0, job_cls: Any = None, **kwargs: Any) -> None:
        raise _Reached({**kwargs, "job_cls": job_cls or self.job_cls})

    def __del__(self) -> None:
        """Nothing was started."""


def cluster_keywords(cluster_class: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords as `JobQueueCluster` would get them, after a site's `__init__` had its say."""
    if cluster_class is JobQueueCluster:
        return dict(kwargs)
    try:
        type("Probe", (cluster_class, _Recorder), {})(**kwargs)
    except _Reached as reached:
        return dict(reached.args[0])
    raise TypeError(f"{cluster_class.__name__}.__init__ does not call super().__init__")


def job_template(job_class: Any, kwargs: Mapping[str, Any], *, mapping: bool) -> JobTemplate:
    """`mapping` is for HTCondor, whose directives are keys and values."""
    keywords = {key: value for key, value in kwargs.items() if key not in _CLUSTER_KEYWORDS}
    keywords |= {
        "log_directory": os.curdir,  # one that exists, or the class would create it
        "job_directives_skip": [] if mapping else [_NOTHING],  # it would match substrings
    }
    job = job_class("tls://scheduler", name="worker", **keywords)
    if mapping:
        header = [f"{key} = {value}" for key, value in job.job_header_dict.items()]
    else:
        header = job.job_header.splitlines()
    return JobTemplate(
        header=tuple(header),
        extra_directives=job.job_extra_directives or ({} if mapping else []),
        prologue=tuple(line for line in job._job_script_prologue or () if line),
        shebang=job.shebang,
        submit_command=tuple(shlex.split(job.submit_command)),
        cancel_command=tuple(shlex.split(job.cancel_command)),
        job_id_pattern=job.job_id_regexp,
    )
