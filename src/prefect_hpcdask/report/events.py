"""Prefect events. Their names and payloads are public: automations depend on them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prefect_hpcdask.core import ledger
from prefect_hpcdask.core.jobs import Cause
from prefect_hpcdask.report.archive import plain, without_time
from prefect_hpcdask.report.floods import Allowance, Floods
from prefect_hpcdask.report.story import Worker

WORKERS_LISTED = 20
# The run page's graph draws only a run's first 50 events.
ALLOWANCES = {
    "hpcdask.cluster.started": Allowance(burst=5, period=60),
    "hpcdask.cluster.closed": Allowance(burst=5, period=60),
    "hpcdask.gate.closed": Allowance(burst=5, period=300),
    "hpcdask.gate.opened": Allowance(burst=5, period=300),
    "hpcdask.gate.failed": Allowance(burst=5, period=60),
    "hpcdask.worker.retired": Allowance(burst=1, period=300),
    "hpcdask.worker.lost": Allowance(burst=10, period=60),
}


@dataclass(frozen=True)
class Event:
    name: str
    at: float
    payload: dict[str, Any]


class Events:
    def __init__(self) -> None:
        self._floods: Floods[tuple[str, ledger.Entry, Worker | None]] = Floods()

    def add(self, entry: ledger.Entry, left: Worker | None) -> None:
        if name := _name(entry, left):
            self._floods.add(name, ALLOWANCES[name], (name, entry, left), entry.at)

    def due(self, now: float, final: bool = False) -> list[Event]:
        events = []
        for group in self._floods.release(now, everything=final):
            name, latest, _ = group[-1]
            workers = [worker for _, _, worker in group if worker]
            details = _workers(workers) if workers else without_time(latest)
            events.append(Event(name, latest.at, plain({"count": len(group), **details})))
        return events


def _name(entry: ledger.Entry, left: Worker | None) -> str | None:
    match entry:
        case ledger.ClusterStarted():
            return "hpcdask.cluster.started"
        case ledger.ClusterClosed():
            return "hpcdask.cluster.closed"
        case ledger.GateClosed():
            return "hpcdask.gate.closed"
        case ledger.GateOpened():
            return "hpcdask.gate.failed" if entry.why == "failed" else "hpcdask.gate.opened"
        case ledger.WorkerLeft() if left:
            retired = entry.cause is Cause.RETIRED
            return "hpcdask.worker.retired" if retired else "hpcdask.worker.lost"
    return None


def _workers(workers: Sequence[Worker]) -> dict[str, Any]:
    return {
        "causes": dict(Counter(worker.cause for worker in workers)),
        "items_rerun": sum(worker.items_rerun for worker in workers),
        "workers": [worker.departure() for worker in workers[:WORKERS_LISTED]],
    }
