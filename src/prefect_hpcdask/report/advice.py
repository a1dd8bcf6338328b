"""What to change. Each rule names its numbers, a setting and a value, or stays silent."""

import math
import re
from collections.abc import Iterator

from prefect_hpcdask.core.jobs import Cause
from prefect_hpcdask.core.plan import DEFAULT_POOL
from prefect_hpcdask.report.story import HungryItem, Pool, Story, lost_by_cause
from prefect_hpcdask.report.text import in_pool, one_line, percent
from prefect_hpcdask.wording import count, duration, size

# What to change, and the numbers that say so.
Advice = dict[str, str]

GB = 10**9
NEARLY_FULL = 0.9
FAR_TOO_MUCH = 4  # times the peak
FEW_ITEMS = 0.1
LOSSES_TO_BLAME_A_HOST = 3
LOSSES_THAT_AN_ITEM_EXPLAINS = 5
COSTLY_GATE = 60.0
WORTH_SAVING = 3600.0  # core-seconds
EXCLUSIONS = {
    "Slurm": 'add "--exclude={}" to job_extra_directives',
    "Grid Engine": 'add "-l h=!{}" to job_extra_directives',
    "LSF": "add '-R \"select[hname!={}]\"' to job_extra_directives",
    "HTCondor": 'add {{"requirements": \'Machine != "{}"\'}} to job_extra_directives',
}


def advise(story: Story) -> list[Advice]:
    advice = list(_hungry_items(story))
    for name, pool in story.pools.items():
        # A pool that no map was sent to is unused, or one of ours for retries with more memory.
        if pool.declared and pool.declared.managed and name in story.maps.longest_item:
            advice += [*_memory(story, name, pool), *_walltime(story, name, pool)]
    advice += _bad_host(story)
    if story.ending:
        advice += list(_costly_gate(story)) or _idle_fleet(story)
    return advice


def _advice(change: str, why: str) -> Advice:
    return {"change": change, "why": why}


def _amount(nbytes: float) -> str:
    """Rounded up to something that one would type."""
    if nbytes <= 0.9 * GB:
        return f"{math.ceil(nbytes / 10**8) * 100}MB"
    return (
        f"{math.ceil(nbytes / GB * 2) / 2:g}GB"
        if nbytes < 4 * GB
        else f"{math.ceil(nbytes / GB)}GB"
    )


def _set_memory(story: Story, name: str, per_worker: float) -> str:
    backend, declared = story.cluster.backend if story.cluster else "", story.pool(name).declared
    if backend == "local":
        return f'Set memory_limit="{_amount(per_worker)}"{in_pool(name)}'
    if backend == "Kubernetes":
        return f'Set the memory limit in resources to "{_amount(per_worker)[:-1]}"{in_pool(name)}'
    per_job = declared.workers_per_job if declared else 1
    shared = f" for each job of {per_job} workers" if per_job > 1 else ""
    return f'Set memory="{_amount(per_worker * per_job)}"{shared}{in_pool(name)}'


def _hungry_items(story: Story) -> Iterator[Advice]:
    by_pool: dict[str, list[HungryItem]] = {}
    for item in story.hungry.values():
        if item.exhausted:
            by_pool.setdefault(item.pool or DEFAULT_POOL, []).append(item)
    for name, items in by_pool.items():
        crashed = [item for item in items if item.crashed]
        moved = [item.moved_to for item in items if item.moved_to and not item.crashed]
        many = len(items) > FEW_ITEMS * story.maps.items
        if crashed:
            largest = max(item.exhausted[-1] for item in crashed)
            why = f"{count(len(crashed), 'item')} ran out of memory at {size(largest)} and crashed."
            if many and all(len(item.exhausted) == 1 for item in crashed):
                yield _advice(_set_memory(story, name, 2 * largest), why)
            else:
                why += " Only such items would move to larger workers."
                yield _advice(f'Set max_memory="{_amount(4 * largest)}"', why)
        elif moved and story.ending and story.ending.state == "Completed":
            smallest = min(item.exhausted[0] for item in items)
            why = (
                f"{len(moved):,} of {count(story.maps.items, 'item')} ran out of memory at "
                f"{size(smallest)}; {size(max(moved))} was enough."
            )
            if many:
                yield _advice(_set_memory(story, name, max(moved)), why)
            else:
                change = f"Send such items to a pool with {_amount(max(moved))} a worker"
                yield _advice(change, f"{why} That saves the workers that they kill first.")


def _memory(story: Story, name: str, pool: Pool) -> Iterator[Advice]:
    if not pool.memory or any(item.pool == name for item in story.hungry.values()):
        return
    peak = f"The peak was {size(pool.peak_memory)} of a worker's {size(pool.memory)}."
    if killed := pool.lost[Cause.MEMORY.value]:
        why = f"{count(killed, 'worker')} ran out of memory at {size(pool.memory)}."
        yield _advice(_set_memory(story, name, 2 * pool.memory), why)
    elif pool.peak_memory > NEARLY_FULL * pool.memory:
        yield _advice(_set_memory(story, name, 1.5 * pool.peak_memory), peak)
    elif (
        story.ending
        and story.ending.state == "Completed"  # or the largest items may never have run
        and story.cluster
        and story.cluster.backend != "local"  # where it is a limit, and reserves nothing
        and 0 < FAR_TOO_MUCH * pool.peak_memory < pool.memory
        and pool.memory > 2 * GB
    ):
        change = _set_memory(story, name, max(GB, 2 * pool.peak_memory))
        yield _advice(change, f"{peak} Smaller jobs often start sooner.")


def _walltime(story: Story, name: str, pool: Pool) -> Iterator[Advice]:
    assert pool.declared
    if not (walltime := pool.declared.walltime):
        return
    longest = story.maps.longest_item.get(name, 0.0)
    if pool.items_too_long:
        why = f"{count(pool.items_too_long, 'item')} outlasted a job of {duration(walltime)}."
    elif killed := pool.lost[Cause.WALLTIME.value]:
        why = f"{count(killed, 'worker')} reached the walltime of {duration(walltime)}."
    elif longest > walltime / 2:
        why = f"An item took {duration(longest)}, over half the walltime of {duration(walltime)}."
    else:
        return
    minutes = math.ceil(max(2 * walltime, 4 * longest) / 60)
    value = f"{minutes}m" if minutes < 120 else f"{math.ceil(minutes / 60)}h"
    yield _advice(f'Set walltime="{value}"{in_pool(name)}', why)


def _bad_host(story: Story) -> Iterator[Advice]:
    if not story.lost_by_host:
        return
    [(host, lost)] = story.lost_by_host.most_common(1)
    everywhere = lost_by_cause(story.pools.values()).total()
    joined = story.joined_by_host
    rate_elsewhere = (story.lost_by_host.total() - lost) / max(1, joined.total() - joined[host])
    if (
        lost - LOSSES_THAT_AN_ITEM_EXPLAINS * story.crashes.seen < LOSSES_TO_BLAME_A_HOST
        or 2 * lost <= everywhere
        or len(joined) < 3
        or lost / joined[host] < 3 * rate_elsewhere
    ):
        return
    change = f"Avoid the host {one_line(host, 80)}"
    how = EXCLUSIONS.get(story.cluster.backend if story.cluster else "")
    if how and re.fullmatch(r"[A-Za-z][\w.-]*", host):  # a queue takes a name, not an address
        change += f": {how.format(host)}"
    yield _advice(
        change, f"It had {lost:,} of the {everywhere:,} losses, among {len(joined):,} hosts."
    )


def _costly_gate(story: Story) -> Iterator[Advice]:
    gate, busy = story.first_gate, story.busy_seconds()
    if not gate or gate.opened.waited < COSTLY_GATE or not gate.early_workers or not busy:
        return
    if gate.idle_seconds > busy / 2 and gate.early_workers < gate.opened.target:
        share = percent(min(gate.idle_seconds, busy), busy)
        yield _advice(
            f"Set gate={gate.early_workers}{in_pool(gate.opened.pool)}",
            f"That many had joined within {duration(gate.early_wait)}, but the wait lasted "
            f"{duration(gate.opened.waited)}. Idle workers could have done {share} of the work.",
        )


def _idle_fleet(story: Story) -> Iterator[Advice]:
    held, busy = story.held_seconds(), story.busy_seconds()
    used = [pool.declared for pool in story.pools.values() if pool.joined]
    if len(used) != 1 or not (plan := used[0]) or not plan.managed or not plan.min_workers:
        return
    working = held - (story.first_gate.idle_seconds if story.first_gate else 0.0)
    shared = story.cluster and story.cluster.backend != "local"
    if shared and not plan.on_demand and working - busy > WORTH_SAVING and 0 < busy < working / 4:
        yield _advice(
            f"Set workers=Fleet(min_workers=0, max_workers={plan.max_workers})",
            f"The workers were busy {percent(busy, held)} of the time. "
            "A fleet that can shrink gives idle jobs back.",
        )
