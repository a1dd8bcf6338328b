"""`options(...)`: settings for the calls inside a `with` block."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from prefect_hpcdask.settings.arguments import UNSET

_current: ContextVar[Mapping[str, Any]] = ContextVar("options", default=MappingProxyType({}))


@contextmanager
def options(*, gate: Any = UNSET, batching: Any = UNSET, pool: Any = UNSET) -> Iterator[None]:
    """Set `gate`, `batching` or `pool` for each `map` and `submit` inside. Blocks may nest.

    `gate` and `batching` take what the runner's arguments take; `pool` takes a pool's name.
    """
    given = {"gate": gate, "batching": batching, "pool": pool}
    token = _current.set({**_current.get(), **{k: v for k, v in given.items() if v is not UNSET}})
    try:
        yield
    finally:
        _current.reset(token)


def current_options() -> Mapping[str, Any]:
    return _current.get()
