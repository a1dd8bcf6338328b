"""The times of the walltime relay: when a job must stop, and when to ask for the next."""

from dataclasses import dataclass

from prefect_hpcdask.core.jobs import Running
from prefect_hpcdask.core.plan import PoolPlan

JOIN_TIMEOUT = 300.0


@dataclass(frozen=True)
class Term:
    """The end of one job, in four steps that share its drain margin."""

    expires: float  # the queue kills it
    margin: float

    @property
    def deadline(self) -> float:
        """Its items should be over."""
        return self.expires - self.margin

    @property
    def cutoff(self) -> float:
        """Items that still run are given up, so that there is time to move data."""
        return self.expires - self.margin / 2

    @property
    def last_call(self) -> float:
        """It is cancelled, whatever has not been moved."""
        return self.expires - self.margin / 4


def drain_margin(plan: PoolPlan, walltime: float) -> float:
    if plan.drain_margin is None:
        return min(max(walltime / 30, 15.0), 300.0, walltime / 4)
    # The queue may have granted less time than was asked for.
    return plan.drain_margin if plan.drain_margin < walltime else walltime / 2


def reported_term(plan: PoolPlan, status: Running, asked_at: float) -> Term | None:
    """The shorter of what was asked for and what the queue granted."""
    elapsed, left = status.elapsed, status.time_left
    if elapsed is None:
        if left is None:
            return None
        return Term(asked_at + left, drain_margin(plan, plan.walltime or left))
    limits = [limit for limit in (plan.walltime, None if left is None else elapsed + left) if limit]
    if not limits:
        return None
    return Term(asked_at - elapsed + min(limits), drain_margin(plan, min(limits)))


def assumed_term(plan: PoolPlan, not_started_at: float, now: float) -> Term | None:
    """For a job that is seen running now: it started as early as it can have."""
    if not plan.walltime:
        return None
    # After an outage of the queue, the last sight of the job may be hours old.
    start = max(not_started_at, now - min(JOIN_TIMEOUT, plan.walltime / 2))
    return Term(start + plan.walltime, drain_margin(plan, plan.walltime))


class Delays:
    """How long jobs have taken to give workers. An estimate rises at once and falls by halves."""

    def __init__(self) -> None:
        self.to_join = 0.0  # from submission
        self.startup = 0.0  # from the job's start

    def observe(self, to_join: float, startup: float) -> None:
        self.to_join = max(to_join, (self.to_join + to_join) / 2)
        self.startup = max(startup, (self.startup + startup) / 2)

    @property
    def lead(self) -> float:
        """How long before a job's deadline its replacement is submitted."""
        return 1.2 * self.to_join + 2

    @property
    def join_timeout(self) -> float:
        return max(JOIN_TIMEOUT, 3 * self.startup)

    @property
    def restart_timeout(self) -> float:
        """How long a running job may be short of workers."""
        return max(60.0, 3 * self.startup)

    @property
    def requeue_timeout(self) -> float:
        return max(300.0, 2 * self.to_join)
