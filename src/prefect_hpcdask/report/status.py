"""Sentences on where the run stands, the same in the log and the report."""

from prefect_hpcdask.core import ledger
from prefect_hpcdask.report.maps import Map
from prefect_hpcdask.report.text import first_few, in_pool, one_line, percent, states
from prefect_hpcdask.wording import count, duration


def waiting(entry: ledger.Waiting, clock_time: str | None = None) -> str:
    line = (
        f"Waiting for workers{in_pool(entry.pool)}: "
        f"{entry.connected:,} of {entry.target:,} after {duration(round(entry.waited))}."
    )
    reason = f" ({one_line(entry.reason)})" if entry.reason else ""
    if entry.pending_jobs:
        line += f" {count(entry.pending_jobs, 'job')} pending{reason}"
        if entry.next_start_in is not None and entry.next_start_in >= 1:
            when = f"at {clock_time}" if clock_time else f"in {duration(entry.next_start_in)}"
            line += f", next expected {when}"
        line += "."
    if entry.starting_jobs:
        line += f" {count(entry.starting_jobs, 'job')} starting."
    if reason and not entry.pending_jobs:
        line += reason
    return line


def gate_opened(entry: ledger.GateOpened) -> str:
    gate, after = f"The gate{in_pool(entry.pool)}", f"after {duration(entry.waited)}"
    have = f"{entry.connected:,} of {count(entry.target, 'worker')}"
    return {
        "met": f"{gate} opened {after} with {count(entry.connected, 'worker')}.",
        "timeout": f"{gate} timed out {after}, so work began with {have}.",
        "walltime": f"{gate} opened early, {after} with {have}: "
        "waiting longer would have used up their walltime.",
        "failed": f"{gate} never opened: {have} {after}.",
    }[entry.why]


def progress(known: Map, with_time_left: bool = True) -> str:
    totals = known.totals
    line = (
        f"{one_line(totals.task, 60)}: {totals.done:,} of {count(totals.items, 'item')} "
        f"({percent(totals.done, totals.items)})"
    )
    if bad := states({state: n for state, n in totals.states.items() if state != "completed"}):
        line += f", {bad}"
    if with_time_left and (left := known.seconds_left()):
        line += f", about {duration(max(1, round(left)))} left"
    return line


def teardown(owned: bool, confirmed: bool, remaining: list[str]) -> str:
    if not owned:
        return "The cluster was not started by this run, and was left as it was."
    if confirmed:
        return "Teardown confirmed: nothing is left."
    if remaining:
        return f"Teardown not confirmed. Still there: {first_few(remaining, limit=20)}."
    return "Teardown not confirmed: jobs may still be there."
