"""Lets occasional happenings through one by one, and gathers floods of them into summaries."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Allowance:
    burst: int
    period: float  # after the burst, one more in each


@dataclass
class _Topic(Generic[T]):
    allowance: Allowance
    tokens: float
    refilled: float
    held: list[tuple[int, T]] = field(default_factory=list)


class Floods(Generic[T]):
    def __init__(self) -> None:
        self._topics: dict[Hashable, _Topic[T]] = {}
        self._arrivals = 0

    def add(self, topic: Hashable, allowance: Allowance, value: T, now: float) -> None:
        if topic not in self._topics:
            self._topics[topic] = _Topic(allowance, allowance.burst, now)
        self._topics[topic].held.append((self._arrivals, value))
        self._arrivals += 1

    def release(self, now: float, everything: bool = False) -> Sequence[Sequence[T]]:
        """Groups of one topic each, in order of arrival. Every value is in exactly one."""
        groups: list[list[tuple[int, T]]] = []
        for topic in self._topics.values():
            if not topic.held:
                continue
            earned = (now - topic.refilled) / topic.allowance.period
            topic.tokens, topic.refilled = min(topic.allowance.burst, topic.tokens + earned), now
            if len(topic.held) <= topic.tokens:
                released = [[value] for value in topic.held]
            elif topic.tokens >= 1 or everything:
                released = [topic.held]
            else:
                continue
            groups += released
            topic.tokens = max(0.0, topic.tokens - len(released))
            topic.held = []
        groups.sort(key=lambda group: group[-1][0])
        return [[value for _, value in group] for group in groups]
