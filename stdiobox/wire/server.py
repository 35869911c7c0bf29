"""Accepting HTTP connections: one task each, a cap on their number, and a drain at the end."""

import errno
import select
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

import h11
import trio

from stdiobox import logs
from stdiobox.wire.connection import Connection, HttpError, PeerGone, Shared, Stage
from stdiobox.wire.http import JSON, Exchange
from stdiobox.wire.jsonrpc import encode

MAX_CONNECTIONS = 2048
BACKLOG = 1024
HANGUP_POLL_SECONDS = 0.1
IDLE_POLL_SECONDS = 1
# At a drain, a request that is already on its way over an idle connection is still served.
IDLE_GRACE_SECONDS = 0.25
ACCEPT_RETRY_SECONDS = 0.1

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_FULL = (
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
)

Handler = Callable[[Exchange], Awaitable[None]]

log = logs.get("http")


def listen(host: str, port: int) -> socket.socket:
    """Raises OSError. Connections queue from here on, before anything serves them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    # Accepted sockets inherit this.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setblocking(False)
    return listener


class Server:
    def __init__(self, listener: socket.socket, handler: Handler) -> None:
        self._listener = listener
        self._handler = handler
        self._shared = Shared()
        self._accepting = trio.CancelScope()
        self._serving = trio.CancelScope()
        self._open = 0

    async def run(self) -> None:
        """Serve until `drain` has run its course. Closes the listener."""
        with self._serving:
            async with trio.open_nursery() as watchers:
                watchers.start_soon(self._watch_hangups)
                watchers.start_soon(self._expire_idle)
                async with trio.open_nursery() as connections:
                    with self._listener:
                        with self._accepting:
                            await self._accept_forever(connections)
                        self._accept_queued(connections)
                    watchers.start_soon(self._close_idle)
                watchers.cancel_scope.cancel()

    def drain(self, seconds: float) -> None:
        """Stop accepting. Requests under way have this long to finish."""
        self._shared.closing = True
        self._accepting.cancel()
        self._serving.deadline = trio.current_time() + seconds

    async def _accept_forever(self, connections: trio.Nursery) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._listener)
            if not self._accept_queued(connections):
                await trio.sleep(ACCEPT_RETRY_SECONDS)

    def _accept_queued(self, connections: trio.Nursery) -> bool:
        for _ in range(BACKLOG):
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    log.warning("accept_failed", reason=error.strerror, hint="Raise the limit of open files.")
                    self._evict_idle()
                    return False
                continue
            sock.setblocking(False)
            if self._open < MAX_CONNECTIONS or self._evict_idle():
                self._open += 1
                connections.start_soon(self._converse, sock)
            else:
                with sock, suppress(OSError):
                    sock.send(_FULL)
        return True

    def _evict_idle(self) -> bool:
        """Silent connections must not keep the door out, so the oldest one makes room."""
        if (oldest := next(iter(self._shared.idle), None)) is None:
            return False
        del self._shared.idle[oldest]
        trio.lowlevel.notify_closing(oldest)
        return True

    async def _close_idle(self) -> None:
        while True:
            await trio.sleep(IDLE_GRACE_SECONDS)
            while self._evict_idle():
                pass

    # The next two look at all connections at once: a timer and a task for each call cost as much as the call.

    async def _expire_idle(self) -> None:
        while True:
            await trio.sleep(IDLE_POLL_SECONDS)
            now = trio.current_time()
            for sock, deadline in self._shared.idle.items():
                if deadline <= now:
                    trio.lowlevel.notify_closing(sock)

    async def _watch_hangups(self) -> None:
        while True:
            await self._shared.watch_wanted.wait()
            await trio.sleep(HANGUP_POLL_SECONDS)
            poll = select.poll()
            for fd in self._shared.watched:
                poll.register(fd, getattr(select, "POLLRDHUP", select.POLLHUP))
            for fd, _ in poll.poll(0):
                self._shared.watched[fd].cancel()
            if not self._shared.watched:
                self._shared.watch_wanted = trio.Event()

    async def _converse(self, sock: socket.socket) -> None:
        connection = Connection(sock, self._shared)
        try:
            while await self._serve_one(connection):
                pass
            if connection.h11.their_state in (h11.SEND_BODY, h11.ERROR):
                await connection.linger()
        except PeerGone:
            pass
        except Exception as error:
            log.bug("connection_failed", error)
        finally:
            self._open -= 1
            trio.lowlevel.notify_closing(sock)
            sock.close()

    async def _serve_one(self, connection: Connection) -> bool:
        """Whether the connection can take another request."""
        exchange = None
        try:
            exchange = Exchange(connection, await connection.next_request())
            await self._handler(exchange)
            return connection.stage is Stage.REUSABLE
        except PeerGone:
            raise
        except HttpError as error:
            status, message = error.status, error.message
        except Exception as error:
            log.bug("request_failed", error)
            status, message = 500, "The box failed on this request. Its log says where."
        finally:
            connection.hold_body(0)
        if connection.stage is Stage.ASKED:
            body = encode({"error": HTTPStatus(status).name.lower(), "message": message})
            head_only = exchange is not None and exchange.method == "HEAD"
            await connection.reply(status, body, JSON, head_only=head_only, last=True)
        return False
