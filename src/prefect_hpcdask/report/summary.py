"""The story as plain JSON. It is stored in the run record, and the report is written from it."""

from statistics import median
from typing import Any

from prefect_hpcdask.report.advice import advise
from prefect_hpcdask.report.archive import plain, without_time
from prefect_hpcdask.report.maps import STATES, MapTotals
from prefect_hpcdask.report.story import LISTED, Pool, Story, lost_by_cause
from prefect_hpcdask.report.text import printable
from prefect_hpcdask.report.verdict import verdict

MAPS_LISTED = 15
Json = dict[str, Any]


def summarise(story: Story) -> Json:
    rows = story.maps.rows(MAPS_LISTED)
    closed, failure = story.closed, story.failure
    summary: Json = plain(
        {
            "verdict": verdict(story),
            "state": story.ending.state if story.ending else None,
            "error": failure and {"type": failure.error, "message": failure.message},
            "seconds": story.now,
            "cluster": story.cluster and without_time(story.cluster),
            "workers": _workers(list(story.pools.values()), story.most_connected),
            "jobs": {
                name: story.jobs[name]
                for name in ("queued", "started", "refused", "failed_to_start")
            },
            "items": _items(rows),
            "batches": sum(row.batches for row in rows),
            "reruns": sum(row.reruns for row in rows),
            "gate_wait": story.gate_wait(),
            "gates": list(story.gates),
            "teardown": closed and without_time(closed),
            "pools": {name: _pool(story, name) for name in story.pools},
            "maps": [_map(row) for row in rows],
            "losses": [worker.departure() for worker in story.losses],
            "crashed_items": [
                {"task": task, "index": item.index, "cause": item.cause, "message": item.message}
                for task, item in story.crashes
            ],
            "out_of_memory": {
                "items": len(story.hungry),
                "first": list(story.hungry.values())[:LISTED],
            },
            "core_seconds": {"held": story.held_seconds(), "busy": story.busy_seconds()},
            "scheduler": _scheduler(story),
            "problems": [{"at": at, "message": message} for at, message in story.problems],
            "advice": advise(story),
        }
    )
    if closed and closed.removal_command:  # whole, however long, or it would not work
        summary["teardown"]["removal_command"] = printable(closed.removal_command, 10**5)
    return summary


def _workers(pools: list[Pool], most_connected: int) -> Json:
    lost = lost_by_cause(pools)
    return {
        "joined": sum(pool.joined for pool in pools),
        "connected": sum(pool.connected for pool in pools),
        "most_connected": most_connected,
        "retired": sum(pool.retired for pool in pools),
        "lost": lost.total(),
        "lost_by_cause": dict(lost.most_common()),
    }


def _items(rows: list[MapTotals]) -> Json:
    total = sum(row.items for row in rows)
    states = {state: sum(row.states[state] for row in rows) for state in STATES}
    return {"total": total, **states, "unfinished": total - sum(row.done for row in rows)}


def _pool(story: Story, name: str) -> Json:
    pool = story.pools[name]
    waits = pool.queue_waits.values
    return {
        "workers": _workers([pool], pool.most_connected),
        "memory": pool.memory,
        "peak_memory": pool.peak_memory,
        "walltime": pool.declared.walltime if pool.declared else None,
        "median_queue_wait": median(waits) if waits else None,
        "longest_queue_wait": pool.longest_queue_wait if waits else None,
    }


def _map(row: MapTotals) -> Json:
    timed = row.states["completed"] + row.states["failed"]
    times = None
    if timed and row.item_seconds:
        mean = min(row.longest, max(row.shortest, row.item_seconds / timed))
        times = {"shortest": row.shortest, "mean": mean, "longest": row.longest}
    return {
        "task": row.task,
        "pool": row.pool,
        "maps": row.maps,
        "track": row.track,
        "items": _items([row]),
        "batches": row.batches,
        "reruns": row.reruns,
        "item_seconds": times,
        "failures": sorted(row.failures.values(), key=lambda group: -group.count),
    }


def _scheduler(story: Story) -> Json:
    watched = story.load.at - story.cluster_since if story.load else 0.0
    return {
        "lost": story.scheduler_losses,
        "mean_cpu": story.scheduler_cpu_seconds / watched if watched > 0 else None,
        **{f"peak_{name}": peak for name, peak in story.scheduler_peaks.items()},
    }
