"""The flow's ties to the scheduler: forwarded ports, and the connection that keeps it alive."""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, TypeVar

import httpx
from distributed.comm import Comm, connect

from prefect_hpcdask.backends.kubernetes.api import PODS, Api
from prefect_hpcdask.backends.kubernetes.watchdog import HOLD

logger = logging.getLogger(__name__)
T = TypeVar("T")

_CONNECT_TIMEOUT = 5
HEARTBEAT = 10  # so that no proxy on the way takes the connection for an unused one
_CHUNK = 256 * 1024
_DATA_CHANNEL = b"\x00"


class Link:
    """Runs an event loop of its own, so that a busy session does not look like a dead one."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._servers: list[asyncio.Server] = []
        self._holding: asyncio.Task[None] | None = None
        self._thread = threading.Thread(target=self._run, name="hpcdask-link", daemon=True)
        self._thread.start()

    def forward(self, pod: str, port: int, local_port: int = 0) -> int:
        """Make a pod's port reachable on loopback, and return the local port. Raises `OSError`."""

        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                await self._carry(pod, port, reader, writer)
            except (Exception, asyncio.CancelledError) as error:  # the peer sees it close
                logger.debug("Stopped forwarding to %s:%s: %r", pod, port, error)
            finally:
                writer.close()

        server = self._call(asyncio.start_server(serve, "127.0.0.1", local_port, limit=_CHUNK))
        self._servers.append(server)
        return int(server.sockets[0].getsockname()[1])

    def hold(self, address: str) -> dict[str, str]:
        """Keep the cluster alive from now on, and return its versions. Raises `OSError`."""

        async def begin() -> dict[str, str]:
            comm, versions = await _greet(address)
            self._holding = asyncio.create_task(_keep(address, comm))
            return versions

        return self._call(begin())

    def close(self) -> None:
        with suppress(RuntimeError):  # already closed
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(1)

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result(6 * _CONNECT_TIMEOUT)
        except OSError:
            raise
        except (Exception, CancelledError) as error:
            work.close()
            raise OSError(str(error) or type(error).__name__) from error

    def _run(self) -> None:
        async def until_closed() -> None:
            await self._closing.wait()
            for server in self._servers:
                server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self._loop.run_until_complete(until_closed())
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    async def _carry(
        self, pod: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Each message starts with its channel, and the first of a channel names the port."""
        from httpx_ws import AsyncWebSocketSession, aconnect_ws

        async def send(socket: AsyncWebSocketSession) -> None:
            while data := await reader.read(_CHUNK):
                await socket.send_bytes(_DATA_CHANNEL + data)

        async def receive(socket: AsyncWebSocketSession) -> None:
            opened: set[bytes] = set()
            while True:
                message = await socket.receive_bytes()
                if message[:1] not in opened:
                    opened.add(message[:1])
                elif message[:1] == _DATA_CHANNEL:
                    writer.write(message[1:])
                    await writer.drain()
                else:
                    raise ConnectionError(message[1:].decode(errors="replace"))

        socket: AsyncWebSocketSession
        async with (
            httpx.AsyncClient(**self._api.client_options()) as client,
            aconnect_ws(
                f"{PODS.path(self._api.namespace)}/{pod}/portforward?ports={port}",
                client,
                # A pong waits behind data, so a late one does not mean that the peer is gone.
                keepalive_ping_timeout_seconds=None,
                **await asyncio.to_thread(self._api.request_options),
            ) as socket,
        ):
            pumps = [asyncio.create_task(pump(socket)) for pump in (send, receive)]
            try:
                await next(asyncio.as_completed(pumps))
            finally:
                for pump in pumps:
                    pump.cancel()
                await asyncio.gather(*pumps, return_exceptions=True)


async def _greet(address: str) -> tuple[Comm, dict[str, str]]:
    comm = await connect(address, timeout=_CONNECT_TIMEOUT)
    try:
        await comm.write({"op": HOLD})
        return comm, await asyncio.wait_for(comm.read(), 2 * _CONNECT_TIMEOUT)
    except BaseException:
        comm.abort()
        raise


async def _keep(address: str, comm: Comm) -> None:
    try:
        while True:
            await asyncio.sleep(HEARTBEAT)
            with suppress(OSError, asyncio.TimeoutError):
                if comm.closed():
                    comm, _ = await _greet(address)
                await comm.write(None)
    finally:
        comm.abort()
