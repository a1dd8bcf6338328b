"""Dask's private names."""

from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Client, Nanny, secede
from distributed.threadpoolexecutor import thread_state


class OneSchedulerClient(Client):
    """Closes when its scheduler goes. Dask's would reconnect to an empty one, and log noisily."""

    async def _reconnect(self) -> None:
        await self._close()


def secede_once() -> None:
    """Dask's `secede` fails the second time, and the task may have called it itself."""
    if getattr(thread_state, "proceed", False):
        secede()


def on_worker_exit(nanny: Nanny, tell: Callable[[int], None]) -> Callable[[], None]:
    """Call `tell` with the exit code of each worker process. Returns the undo."""
    original: Callable[[int], Awaitable[Any]] = nanny._on_worker_exit

    async def exited(exitcode: int) -> None:
        tell(exitcode)
        await original(exitcode)

    vars(nanny)["_on_worker_exit"] = exited
    return lambda: vars(nanny).update(_on_worker_exit=original)
