"""The live jobs and connected workers of one pool, with counts that cost nothing to read."""

from dataclasses import dataclass, field
from enum import Enum, auto

from prefect_hpcdask.core.fleet.relay import Term
from prefect_hpcdask.core.jobs import Pending, Verdict


class Phase(Enum):
    SUBMITTING = auto()
    PENDING = auto()
    STARTING = auto()  # running, and no worker has joined
    WORKING = auto()
    DRAINING = auto()  # its workers finish what they have started
    HANDING_OVER = auto()  # its workers move their data


@dataclass(eq=False)
class Job:
    name: str
    queued_at: float
    not_started_at: float  # the last time that it is known not to have run
    phase: Phase = Phase.SUBMITTING
    since: float = 0.0  # when it entered its phase
    job_id: str = ""
    accepted_at: float = 0.0
    pending: Pending = field(default_factory=Pending)
    hopeless_since: float | None = None
    requeued: bool = False
    restarts: int = 0
    started_at: float | None = None  # when we learned that it runs
    born: float | None = None  # when its first worker joined
    term: Term | None = None
    workers: dict[str, "Worker"] = field(default_factory=dict)
    short_since: float | None = None  # it has had too few workers from then on
    # It is on its way out, so it no longer counts toward the jobs wanted.
    relieved: bool = False
    why_retired: str = ""


@dataclass(eq=False)
class Worker:
    name: str
    job: Job | None
    joined_at: float
    serving: bool = True  # it may be given batches
    peak_memory: int = 0
    seen: Verdict | None = None  # what its nanny or the Dask scheduler saw
    fate: Verdict | None = None  # known before it leaves, because its job is over


class Roster:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.workers: dict[str, Worker] = {}
        self.serving = 0  # workers that are connected and not draining
        self._relieved = 0
        self._by_phase: dict[Phase, dict[str, Job]] = {phase: {} for phase in Phase}

    @property
    def supply(self) -> int:
        """Jobs that count toward the number wanted."""
        return len(self.jobs) - self._relieved

    @property
    def unproven(self) -> int:
        """Jobs from which no worker has joined yet."""
        return self.count(Phase.SUBMITTING) + self.count(Phase.PENDING) + self.count(Phase.STARTING)

    def count(self, phase: Phase) -> int:
        return len(self._by_phase[phase])

    def having(self, phase: Phase) -> list[Job]:
        """In the order in which they entered the phase."""
        return list(self._by_phase[phase].values())

    def add(self, job: Job) -> None:
        self.jobs[job.name] = self._by_phase[job.phase][job.name] = job

    def move(self, job: Job, phase: Phase, now: float) -> None:
        del self._by_phase[job.phase][job.name]
        job.phase, job.since = phase, now
        self._by_phase[phase][job.name] = job

    def relieve(self, job: Job) -> None:
        if not job.relieved:
            job.relieved = True
            self._relieved += 1

    def remove(self, job: Job) -> None:
        del self.jobs[job.name], self._by_phase[job.phase][job.name]
        self._relieved -= job.relieved

    def add_worker(self, worker: Worker) -> None:
        self.workers[worker.name] = worker
        self.serving += 1
        if worker.job:
            worker.job.workers[worker.name] = worker

    def stand_down(self, worker: Worker) -> None:
        self.serving -= worker.serving
        worker.serving = False

    def remove_worker(self, worker: Worker) -> None:
        self.stand_down(worker)
        del self.workers[worker.name]
        if worker.job:
            del worker.job.workers[worker.name]
