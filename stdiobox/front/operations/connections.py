"""The operations port's connections. Hypercorn speaks on each; we bound their number and their time."""

import math
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from stdiobox import logs
from stdiobox.tasks import background
from stdiobox.wire.accept import accept_forever

MAX_CONNECTIONS = 64
# From its opening, or from its last request with the token, whatever else it sends.
IDLE_SECONDS = 5
# A watcher has nothing to say.
MAX_WATCHER_MESSAGE_BYTES = 1024

log = logs.get("operations")


class OpsConnection:
    def __init__(self) -> None:
        self.scope = trio.CancelScope(deadline=trio.current_time() + IDLE_SECONDS)
        self.vouched = False
        self._watchers = 0

    def vouch(self) -> None:
        """A request has shown the token."""
        self.vouched = True
        self.scope.deadline = math.inf if self._watchers else trio.current_time() + IDLE_SECONDS

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        self._watchers += 1
        try:
            self.vouch()
            yield
        finally:
            self._watchers -= 1
            self.vouch()


async def serve(listener: socket.socket, application: Callable[..., Awaitable[None]]) -> None:
    """`application` is called as in ASGI, with the OpsConnection first."""
    config = Config()
    config.errorlog, config.include_server_header = None, False
    config.websocket_max_message_size = MAX_WATCHER_MESSAGE_BYTES
    connections: set[OpsConnection] = set()
    room = trio.Semaphore(MAX_CONNECTIONS)

    async def run(connection: OpsConnection, sock: socket.socket) -> None:
        try:
            with trio.socket.from_stdlib_socket(sock) as own, connection.scope:
                await _converse(own, ASGIWrapper(partial(application, connection)), config)
        except Exception as error:
            # Whatever a connection does to Hypercorn, the others go on; a stranger cannot fill the log.
            if connection.vouched:
                log.bug("operations_listener_failed", error)
        finally:
            connections.discard(connection)
            room.release()

    async def take(sock: socket.socket) -> None:
        if room.value == 0 and connections:
            # The oldest without the token gives way, so strangers cannot keep a scrape out.
            min(connections, key=lambda each: (each.vouched, each.scope.deadline)).scope.cancel()
        try:
            await room.acquire()
        except BaseException:
            sock.close()
            raise
        connections.add(connection := OpsConnection())
        tasks.start_soon(run, connection, sock)

    async with trio.open_nursery() as tasks:
        await accept_forever(listener, take)


async def _converse(sock: trio.socket.SocketType, application: ASGIWrapper, config: Config) -> None:
    async def cut_when_cancelled() -> None:
        # Hypercorn shields its writes, so only this frees one to a peer that does not read.
        try:
            await trio.sleep_forever()
        finally:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    async with background(cut_when_cancelled):
        stream = trio.SocketStream(sock)
        await TCPServer(application, config, WorkerContext(None), {}, stream)  # type: ignore[arg-type]
