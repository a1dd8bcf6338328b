"""The entries of a run's ledger. Logs, events, the report and the run record are views of them.

`at` is seconds since the run's first submission. Entries are stored in the run record,
so their names and fields are a stored format. `job` is our name for a job, and `job_id` the
queue's. `worker` is unique within a run, even where Dask reuses a name.
"""

from dataclasses import dataclass
from typing import Literal

from prefect_hpcdask.core.jobs import Cause


@dataclass(frozen=True)
class Entry:
    at: float


@dataclass(frozen=True)
class PoolDeclared(Entry):
    pool: str
    min_workers: int
    max_workers: int
    workers_per_job: int
    threads: int
    memory: int | None  # of one worker
    walltime: float | None
    managed: bool
    on_demand: bool


@dataclass(frozen=True)
class ClusterStarted(Entry):
    """The Dask scheduler answers. Written again after each rebuild."""

    backend: str
    address: str
    dashboard_link: str | None
    tunnel_command: str | None


@dataclass(frozen=True)
class SchedulerLost(Entry):
    evidence: str
    rebuilding: bool


@dataclass(frozen=True)
class ClusterClosed(Entry):
    owned: bool  # False for a cluster that we only used
    confirmed: bool  # a query found nothing left
    remaining: tuple[str, ...]
    removal_command: str | None


@dataclass(frozen=True)
class JobQueued(Entry):
    pool: str
    job: str
    job_id: str


@dataclass(frozen=True)
class JobRefused(Entry):
    pool: str
    message: str
    transient: bool


@dataclass(frozen=True)
class JobStarted(Entry):
    pool: str
    job: str


@dataclass(frozen=True)
class JobEnded(Entry):
    pool: str
    job: str
    cause: Cause
    evidence: str
    failed_to_start: bool  # it ended by itself before any worker joined


@dataclass(frozen=True)
class WorkerJoined(Entry):
    pool: str
    worker: str
    job: str | None
    host: str
    threads: int
    memory: int | None


@dataclass(frozen=True)
class WorkerLeft(Entry):
    """`at` is when it left, which may be before the entries ahead of it: a cause takes time."""

    pool: str
    worker: str
    cause: Cause
    evidence: str
    items_rerun: int
    busy_seconds: float  # summed over its threads
    peak_memory: int


@dataclass(frozen=True)
class GateClosed(Entry):
    pool: str
    target: int
    connected: int


@dataclass(frozen=True)
class GateOpened(Entry):
    pool: str
    target: int
    connected: int
    waited: float
    # "walltime": waiting longer would have used up the first workers.
    # "failed": it never opened, and its maps failed.
    why: Literal["met", "timeout", "walltime", "failed"]


@dataclass(frozen=True)
class Waiting(Entry):
    """Work waits for workers. Written when that changes, and now and then when it does not."""

    pool: str
    target: int
    connected: int
    waited: float
    pending_jobs: int
    starting_jobs: int  # running, with no worker yet
    reason: str  # the queue's
    next_start_in: float | None


@dataclass(frozen=True)
class FleetCounted(Entry):
    """Worker counts, written when they change."""

    pool: str
    wanted: int
    pending: int
    connected: int


@dataclass(frozen=True)
class LoadSampled(Entry):
    scheduler_cpu: float  # share of one core since the last sample
    scheduler_memory: int
    scheduler_tasks: int
    busy_seconds: float  # of all workers so far
    peak_memory: dict[str, int]  # of any one worker so far, by pool


@dataclass(frozen=True)
class MapStarted(Entry):
    """A call of `map`, or the `submit` calls of one task, which count as one growing map."""

    map: int
    task: str
    pool: str
    items: int
    submitted_singly: bool
    track: Literal["items", "batches"]
    why: str  # the reason for `track` when "auto" chose it, else ""


@dataclass(frozen=True)
class FailureGroup:
    exception: str  # the class's name
    count: int
    message: str  # of the first
    indices: tuple[int, ...]  # the first few


@dataclass(frozen=True)
class MapCounted(Entry):
    """Totals so far; it supersedes the map's earlier counts."""

    map: int
    items: int
    # "completed", "failed", "crashed", "cancelled" and "not_ready" (an upstream item failed).
    states: dict[str, int]
    batches: int
    reruns: int
    item_seconds: float
    shortest: float
    longest: float
    failures: tuple[FailureGroup, ...]


@dataclass(frozen=True)
class ItemCrashed(Entry):
    map: int
    index: int
    cause: Cause
    message: str


@dataclass(frozen=True)
class ItemOutOfMemory(Entry):
    map: int
    index: int
    memory: int | None  # of the worker that it exhausted
    next_memory: int | None  # of the worker that it moves to, if it moves


@dataclass(frozen=True)
class Notice(Entry):
    """Anything else that the person waiting should read."""

    level: Literal["info", "warning", "error"]
    message: str


@dataclass(frozen=True)
class RunFailed(Entry):
    error: str  # the class's name
    message: str


@dataclass(frozen=True)
class FlowEnded(Entry):
    state: str  # the name of the flow run's state, or "Interrupted"
