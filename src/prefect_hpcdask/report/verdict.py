"""The report's first line: is the run waiting and why, how far it has got, or how it ended."""

from collections import Counter

from prefect_hpcdask.report import status
from prefect_hpcdask.report.maps import STATES
from prefect_hpcdask.report.story import Story
from prefect_hpcdask.report.text import causes, one_line, percent, sentence, states
from prefect_hpcdask.wording import count, duration


def verdict(story: Story) -> str:
    parts = [_ended(story) if story.ending or story.failure else _under_way(story)]
    if lost := sum((pool.lost for pool in story.pools.values()), Counter[str]()):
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
    items = count(maps.items, "item")
    if completed == maps.items:
        outcome = f"all {items} completed" if completed > 1 else f"{items} completed"
    else:
        others = states({**by_state, "unfinished": maps.items - maps.done})
        outcome = f"{completed:,} of {items} completed, {others}"
    state = story.ending.state if story.ending else "Failing"
    took = duration(story.ending.at if story.ending else story.now)
    line = f"{state} {'in' if state == 'Completed' else 'after'} {took}: {outcome}."
    if story.failure:
        first_line = story.failure.message.strip().partition("\n")[0]
        line += f" {story.failure.error}: {sentence(one_line(first_line))}"
    return line


def _under_way(story: Story) -> str:
    maps = story.maps
    waits = [status.waiting(pool.waiting) for pool in story.pools.values() if pool.waiting]
    if not story.cluster and not waits:
        return "Starting the cluster."
    if not maps.running:
        workers = count(len(story.connected), "worker")
        return f"Idle: {count(maps.done, 'item')} done, none waiting, {workers} connected."
    done = f"{maps.done:,} of {count(maps.items, 'item')} done"
    pools = [story.pool(known.totals.pool) for known in maps.running.values()]
    if not story.connected or all(pool.waiting or pool.gate for pool in pools):
        return " ".join([*(waits[:2] or ["Waiting for workers."]), f"{done}."])
    line = f"Running on {count(len(story.connected), 'worker')}: {done}"
    line += f" ({percent(maps.done, maps.items)})"
    by_state = _by_state(story)
    if bad := states({**by_state, "completed": 0}):
        line += f", {bad}"
    # A map that has not begun has no rate, and an estimate without it would be too short.
    estimates = [known.seconds_left() or 0.0 for known in maps.running.values()]
    if all(estimates):
        line += f", about {duration(max(1, round(max(estimates))))} left"
    return " ".join([f"{line}.", *waits[:2]])
