"""The run log: for someone who has been waiting, and never a line per item."""

import logging
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from prefect_hpcdask.core import ledger
from prefect_hpcdask.core.jobs import Cause
from prefect_hpcdask.report import status
from prefect_hpcdask.report.floods import Allowance, Floods
from prefect_hpcdask.report.maps import Map
from prefect_hpcdask.report.story import Story, Worker
from prefect_hpcdask.report.text import (
    cause_name,
    causes,
    first_few,
    in_pool,
    one_line,
    printable,
    sentence,
    states,
)
from prefect_hpcdask.wording import count, duration, size

Line = tuple[int, str]
# A line, and the worker whose leaving it tells.
_Told = tuple[int, str, Worker | None]

USUAL = Allowance(burst=5, period=60)
GENEROUS = Allowance(burst=20, period=30)
WAITING = Allowance(burst=4, period=15)
SELDOM = Allowance(burst=1, period=300)
PROGRESS_PAUSES = (30.0, 600.0)
MAPS_IN_A_PROGRESS_LINE = 3
LONGEST_LINE = 4000
LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class LogLines:
    def __init__(self, story: Story, started: float) -> None:
        """`started` is the time of day that the entries' `at` counts from."""
        self._story = story
        self._started = started
        self._floods: Floods[tuple[Hashable, _Told]] = Floods()
        self._last_progress = 0.0

    def add(self, entry: ledger.Entry, left: Worker | None) -> None:
        """Call it once the story has the entry."""
        for topic, allowance, level, text in self._tell(entry, left):
            self._floods.add(topic, allowance, (topic, (level, text, left)), entry.at)

    def due(self, now: float, final: bool = False) -> list[Line]:
        lines = []
        for group in self._floods.release(now, everything=final):
            if line := self._summarise(group[0][0], [told for _, told in group]):
                lines.append(line)
        lines += self._progress(now)
        return [(level, printable(text, LONGEST_LINE)) for level, text in lines]

    def _tell(
        self, entry: ledger.Entry, left: Worker | None
    ) -> Iterator[tuple[Hashable, Allowance, int, str]]:
        story, kind = self._story, type(entry).__name__
        match entry:
            case ledger.MapCounted():
                known = story.maps.by_number.get(entry.map)
                if known and known.finished and not known.started.submitted_singly:
                    clean = known.totals.states["completed"] == entry.items
                    level = logging.INFO if clean else logging.WARNING
                    yield (kind, clean), USUAL, level, _map_ended(known, entry.at)
            case ledger.MapStarted():
                if text := self._map_started(entry):
                    yield kind, USUAL, logging.INFO, text
            case ledger.WorkerLeft() if left and entry.cause is not Cause.RETIRED:
                yield "lost", USUAL, logging.WARNING, _lost(left)
            case ledger.WorkerLeft() if left and not (story.ending or story.failure):
                yield "retired", SELDOM, logging.INFO, ""
            case ledger.PoolDeclared() if entry.managed:
                yield kind, GENEROUS, logging.INFO, _pool(entry)
            case ledger.ClusterStarted():
                yield kind, GENEROUS, logging.INFO, _cluster(entry)
            case ledger.SchedulerLost():
                text = f"The Dask scheduler was lost: {sentence(entry.evidence)}"
                if entry.rebuilding:
                    yield kind, USUAL, logging.WARNING, f"{text} Starting a new one."
                else:
                    yield kind, USUAL, logging.ERROR, text
            case ledger.JobRefused():
                text = f"The queue refused a job{in_pool(entry.pool)}: {sentence(entry.message)}"
                again = " It will be tried again." if entry.transient else ""
                yield kind, Allowance(1, 60), logging.WARNING, text + again
            case ledger.JobEnded() if entry.failed_to_start:
                text = f"A job{in_pool(entry.pool)} ended before a worker joined: {entry.evidence}"
                yield kind, Allowance(2, 60), logging.WARNING, text
            case ledger.Waiting():
                yield ("waiting", entry.pool), WAITING, logging.INFO, self._waiting(entry)
            case ledger.GateOpened() if entry.waited > 0 or entry.why != "met":
                self._last_progress = max(self._last_progress, entry.at)
                level = logging.INFO if entry.why == "met" else logging.WARNING
                yield (kind, level), USUAL, level, status.gate_opened(entry)
            case ledger.ItemCrashed():
                item = f"Item {entry.index} of {one_line(story.maps.task(entry.map), 60)}"
                yield kind, USUAL, logging.ERROR, f"{item} crashed: {entry.message}"
            case ledger.ItemOutOfMemory():
                yield kind, USUAL, logging.WARNING, _hungry(entry, story.maps.task(entry.map))
            case ledger.Notice():
                yield (kind, entry.level), GENEROUS, LEVELS[entry.level], entry.message
            case ledger.RunFailed():
                yield kind, USUAL, logging.ERROR, f"{entry.error}: {entry.message}"
            case ledger.ClusterClosed():
                yield kind, USUAL, *_closed(entry)

    def _summarise(self, topic: Hashable, group: Sequence[_Told]) -> Line | None:
        level, latest, _ = group[-1]
        workers = [worker for _, _, worker in group if worker]
        if topic == "retired":
            connected = len(self._story.connected)
            return level, f"Retired {count(len(workers), 'worker')}; {connected:,} connected."
        if isinstance(topic, tuple) and topic[0] == "waiting":
            # Only the latest is news, and not even that once the wait is over.
            return (level, latest) if self._story.pool(topic[1]).waiting else None
        if len(group) == 1:
            return level, latest
        if topic == "lost":
            return level, _many_lost(workers)
        return level, f"{sentence(latest)} (And {len(group) - 1:,} more like this.)"

    def _waiting(self, entry: ledger.Waiting) -> str:
        if entry.next_start_in is None or entry.next_start_in < 60:
            return status.waiting(entry)
        expected = time.localtime(self._started + entry.at + entry.next_start_in)
        shape = "%H:%M" if entry.next_start_in < 12 * 3600 else "%H:%M on %d %b"
        return status.waiting(entry, time.strftime(shape, expected))

    def _map_started(self, entry: ledger.MapStarted) -> str | None:
        if len(self._story.maps.running) == 1:
            self._last_progress = entry.at
        task = one_line(entry.task, 60)
        each = "item" if entry.track == "items" else "batch"
        choice = f"one task run for each {each}" + (f" ({entry.why})" if entry.why else "")
        if not entry.submitted_singly:
            return (
                f"Mapping {task} over {count(entry.items, 'item')}{in_pool(entry.pool)}, {choice}."
            )
        if entry.track == "batches":
            return f"Submitting {task}{in_pool(entry.pool)}, {choice}."
        return None

    def _progress(self, now: float) -> list[Line]:
        story = self._story
        shortest, longest = PROGRESS_PAUSES
        pause = min(longest, max(shortest, now / 10))
        if story.ending or now - self._last_progress < pause:
            return []
        moving = [m for m in story.maps.running.values() if not story.pool(m.totals.pool).waiting]
        if not moving:
            return []
        self._last_progress = now
        moving.sort(key=lambda known: -known.totals.items)
        parts = [status.progress(known) for known in moving[:MAPS_IN_A_PROGRESS_LINE]]
        if others := len(moving) - len(parts):
            parts.append(count(others, "more map"))
        workers = count(len(story.connected), "worker")
        return [(logging.INFO, f"{'; '.join(parts)}. {workers} connected.")]


def _pool(entry: ledger.PoolDeclared) -> str:
    low, high, per_job = entry.min_workers, entry.max_workers, entry.workers_per_job
    workers, jobs = count(high, "worker"), count(-(-high // per_job), "job")
    if low != high:
        workers, jobs = f"{low:,} to {workers}", f"up to {jobs}"
    each = count(entry.threads, "thread") + (f" and {size(entry.memory)}" if entry.memory else "")
    walltime = f" of {duration(entry.walltime)}" if entry.walltime else ""
    when = ", once work needs them" if entry.on_demand else ""
    return f"Asking for {workers}{in_pool(entry.pool)} ({each} each) in {jobs}{walltime}{when}."


def _cluster(entry: ledger.ClusterStarted) -> str:
    line = f"The Dask scheduler is up at {entry.address} ({entry.backend})."
    if entry.dashboard_link:
        line += f" Dashboard: {entry.dashboard_link}"
    if entry.tunnel_command:
        line += f"\nTo reach it from your own machine: {entry.tunnel_command}"
    return line


def _map_ended(known: Map, at: float) -> str:
    totals = known.totals
    line = (
        f"{one_line(totals.task, 60)}: {states(totals.states) or 'no items'} in "
        f"{duration(at - known.started.at)}, {count(totals.batches, 'batch', 'batches')}"
    )
    line += f", {count(totals.reruns, 'rerun')}." if totals.reruns else "."
    if totals.failures:
        worst = max(totals.failures.values(), key=lambda group: group.count)
        line += f" {worst.count:,} raised {worst.exception}: {one_line(worst.message)}"
    return line


def _lost(worker: Worker) -> str:
    assert worker.cause is not None and worker.left is not None
    job = f"job {worker.job_id} " if worker.job_id else ""
    line = (
        f"Lost a worker{in_pool(worker.pool)} ({job}on {worker.host}) after "
        f"{duration(worker.left - worker.joined)}: {cause_name(worker.cause.value)}"
    )
    line += f" ({worker.evidence})." if worker.evidence else "."
    if worker.items_rerun:
        line += f" {count(worker.items_rerun, 'item')} will run again."
    return line


def _many_lost(workers: Sequence[Worker]) -> str:
    by_cause = Counter(worker.cause.value for worker in workers if worker.cause)
    hosts = [host for host, _ in Counter(worker.host for worker in workers).most_common()]
    line = f"Lost {len(workers):,} workers ({causes(by_cause)}) on {first_few(hosts, limit=3)}."
    if reruns := sum(worker.items_rerun for worker in workers):
        line += f" {count(reruns, 'item')} will run again."
    if workers[-1].evidence:
        line += f" The latest: {workers[-1].evidence}"
    return line


def _hungry(entry: ledger.ItemOutOfMemory, task: str) -> str:
    line = f"Item {entry.index} of {one_line(task, 60)} ran out of memory"
    line += f" on a worker with {size(entry.memory)}." if entry.memory else "."
    if entry.next_memory:
        line += f" It will run again with {size(entry.next_memory)}."
    return line


def _closed(entry: ledger.ClusterClosed) -> Line:
    line = status.teardown(entry.owned, entry.confirmed, list(entry.remaining))
    if entry.confirmed or not entry.owned:
        return logging.INFO, line
    if entry.removal_command:
        line += f" To remove them: {entry.removal_command}"
    return logging.ERROR, line
