"""The report's first line: is the run waiting and why, how far it has got, or how it ended.

The artifact's card shows only its start, so what matters most comes first.
"""

from prefect_hpcdask.report import status
from prefect_hpcdask.report.maps import STATES
from prefect_hpcdask.report.story import Story, lost_by_cause
from prefect_hpcdask.report.text import causes, one_line, percent, sentence, states
from prefect_hpcdask.wording import count, duration


def verdict(story: Story) -> str:
    parts = [_ended(story) if story.ending or story.failure else _under_way(story)]
    if lost := lost_by_cause(story.pools.values()):
        parts.append(f"{count(lost.total(), 'worker')} lost ({causes(lost)}).")
    if story.closed and story.closed.owned and not story.closed.confirmed:
        parts.append("Teardown not confirmed.")
    return " ".join(parts)


def _by_state(story: Story) -> dict[str, int]:
    rows = story.maps.rows(1)
    return {state: sum(row.states[state] for row in rows) for state in STATES}


def _ended(story: Story) -> str:
    maps, by_state = story.maps, _by_state(story)
    completed = by_state.pop("completed")
    state = story.ending.state if story.ending else "Failing"
    if state == "Running":  # the runner was closed before its flow ended
        state = "Ended"
    took = duration(story.ending.at if story.ending else story.now)
    items = count(maps.items, "item")
    verb = "" if state == "Completed" and not story.failure else " completed"
    if completed < maps.items:
        others = states({**by_state, "unfinished": maps.items - maps.done})
        outcome = f"{completed:,} of {items}{verb}, {others}, after {took}."
    else:
        every = "all " if completed > 1 else ""
        outcome = f"{every}{items}{verb} in {took}."
    if not story.failure:
        return f"{state}: {outcome}"
    why = sentence(one_line(story.failure.message.strip().partition("\n")[0]))
    return f"{state}: {story.failure.error}: {why} {outcome[0].upper()}{outcome[1:]}"


def _under_way(story: Story) -> str:
    maps = story.maps
    waits = [status.waiting(wait) for name in story.pools if (wait := story.waiting(name))]
    if not story.cluster and not waits:
        return "Starting the cluster."
    if not maps.running:
        workers = count(len(story.connected), "worker")
        return f"Idle: {count(maps.done, 'item')} done, none waiting, {workers} connected."
    done = f"{maps.done:,} of {count(maps.items, 'item')} done"
    pools = [story.pool(known.totals.pool) for known in maps.running.values()]
    if not story.connected or all(pool.waiting or pool.closed_gates for pool in pools):
        return " ".join([*(waits[:2] or ["Waiting for workers."]), f"{done}."])
    line = f"Running: {done} ({percent(maps.done, maps.items)})"
    by_state = _by_state(story)
    if bad := states({**by_state, "completed": 0}):
        line += f", {bad}"
    # A map that has not begun has no rate, and an estimate without it would be too short.
    estimates = [known.seconds_left() or 0.0 for known in maps.running.values()]
    if all(estimates):
        line += f", about {duration(max(1, round(max(estimates))))} left"
    return " ".join([f"{line}, on {count(len(story.connected), 'worker')}.", *waits[:2]])
