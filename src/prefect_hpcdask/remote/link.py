"""An ordered two-way stream of small tuples over one Dask connection."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from distributed.comm import Comm, connect
from distributed.protocol import Serialize

from prefect_hpcdask.remote.messages import Answer, Question


class Link:
    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self._outbox: list[tuple[Any, ...]] = []
        self._writer: asyncio.Task[None] | None = None

    @classmethod
    async def open(
        cls, address: str, connection_args: Any, handler: str, /, **fields: Any
    ) -> "Link":
        comm = await connect(address, **connection_args)
        await comm.write({"op": handler, "reply": False, **fields})
        return cls(comm)

    def send(self, *frame: Any) -> None:
        """Frames sent in one turn of the event loop travel together."""
        if not self._comm.closed():
            self._outbox.append(frame)
            self._writer = self._writer or asyncio.create_task(self._write())

    async def _write(self) -> None:
        try:
            while self._outbox:
                frames, self._outbox = self._outbox, []
                await self._comm.write(frames)
        except Exception:
            self.abort()
        finally:
            self._writer = None

    async def frames(self) -> AsyncIterator[tuple[Any, ...]]:
        with suppress(OSError):
            while True:
                for frame in await self._comm.read():
                    # Within one process nothing is serialized, so nothing is unwrapped.
                    last = frame[-1]
                    yield (*frame[:-1], last.data) if isinstance(last, Serialize) else frame

    async def close(self) -> None:
        if self._writer:
            await self._writer
        with suppress(OSError):
            await self._comm.close()

    def abort(self) -> None:
        self._comm.abort()


class Questions:
    """Matches answers to questions, on either side of the hub."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._open: dict[int, asyncio.Future[Any]] = {}
        self._closed = False

    async def ask(self, send: Callable[[Question], None], kind: str, payload: Any) -> Any:
        if self._closed:
            raise ConnectionError("the connection through the Dask scheduler is closed")
        question = Question(next(self._ids), kind, payload)
        future = self._open[question.id] = asyncio.get_running_loop().create_future()
        try:
            send(question)
            return await future
        finally:
            del self._open[question.id]

    def settle(self, answer: Answer) -> None:
        if (future := self._open.get(answer.id)) and not future.done():
            if answer.error is None:
                future.set_result(answer.value)
            else:
                future.set_exception(ConnectionError(answer.error))

    def close(self) -> None:
        self._closed = True
        for question in self._open:
            self.settle(Answer(question, error="the connection through the Dask scheduler closed"))


async def answer(question: Question, value: Awaitable[Any], send: Callable[[Answer], None]) -> None:
    try:
        send(Answer(question.id, await value))
    except Exception as error:
        send(Answer(question.id, error=f"{type(error).__name__}: {error}"))


class Tasks:
    """Background tasks, which asyncio itself holds only weakly."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._on_error = on_error

    def start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)

    def cancel(self) -> None:
        for task in self._running:
            if task is not asyncio.current_task():
                task.cancel()
