"""The runner's arguments as they were given. `resolve` merges them with the other sources."""

from dataclasses import dataclass, fields
from datetime import timedelta
from enum import Enum
from typing import Any, Final, Literal

Duration = str | float | timedelta


class Unset(Enum):
    UNSET = "UNSET"

    def __repr__(self) -> str:
        return "UNSET"


UNSET: Final = Unset.UNSET


@dataclass(frozen=True)
class Fleet:
    """How many workers to keep. Counts are workers, never jobs.

    `min_workers` alone is a fixed size; `max_workers` alone starts from none.
    `drain_margin` is how long before its walltime a worker stops taking work.
    `no_workers_timeout` is how long work may wait with no worker at all; None is for ever.
    """

    min_workers: int | None = None
    max_workers: int | None = None
    drain_margin: Duration | None = None
    no_workers_timeout: Duration | None = "12h"


@dataclass(frozen=True)
class Gate:
    """How many workers must have joined before a map starts.

    `workers` is a number or a fraction of the fleet's minimum, and that minimum if left out.
    A `timeout` of None waits for ever.
    """

    workers: int | float | None = None
    timeout: Duration | None = "10m"
    on_timeout: Literal["proceed", "fail"] = "proceed"


@dataclass(frozen=True)
class Batching:
    """How many items make one Dask task, and whether items or batches are Prefect task runs."""

    size: int | Literal["auto"] = "auto"
    track: Literal["auto", "items", "batches"] = "auto"


@dataclass(frozen=True)
class RunnerArguments:
    """None turns `gate` and `batching` off, and leaves any other argument to the settings."""

    cluster: Any = UNSET
    address: Any = UNSET
    cluster_class: Any = UNSET
    cluster_kwargs: Any = UNSET
    adapt_kwargs: Any = UNSET
    client_kwargs: Any = UNSET
    performance_report_path: Any = UNSET
    workers: Any = UNSET
    gate: Any = UNSET
    batching: Any = UNSET
    max_crashes: Any = UNSET
    pools: Any = UNSET
    max_memory: Any = UNSET
    profile: Any = UNSET
    rehearse: Any = UNSET

    def given(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not UNSET}

    def check(self) -> None:
        """Raise `SettingsError` for what is wrong whatever other sources say. Does no I/O."""
        from prefect_hpcdask.settings.layers import ARGUMENTS, read_layer

        read_layer(self.given(), ARGUMENTS)
