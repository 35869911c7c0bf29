"""One HTTP/1.1 connection of a server, over h11.

The socket is a plain non-blocking one, and Trio is asked only to wait: a read or write that can
complete at once costs no trip through the scheduler.
"""

import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import urlsplit

import h11
import trio

MAX_HEAD_BYTES = 64 * 1024
REQUEST_SECONDS = 30
KEEP_ALIVE_SECONDS = 75
REPLY_SECONDS = 60
LINGER_SECONDS = 2
READ_BYTES = 64 * 1024
# What a slow reader may fall behind before `offer` drops chunks.
MAX_OFFERED_BYTES = 256 * 1024
# All replies that wait for slow readers together; beyond it the oldest is given up.
MAX_STALLED_BYTES = 128 * 1024 * 1024

# All request bodies in memory together. Small ones, and one alone, are always taken.
MAX_HELD_BODY_BYTES = 128 * 1024 * 1024

Headers = Iterable[tuple[str, str]]
JSON = (("Content-Type", "application/json"),)

_REASONS = {status.value: status.phrase for status in HTTPStatus}
_END = h11.EndOfMessage()


class HttpError(Exception):
    """A request that gets this status and no further thought."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


class PeerGone(Exception):
    """Nothing more can be said on this connection."""


@dataclass
class Shared:
    """What a server's connections have in common. Each dictionary is in order of age."""

    closing: bool = False
    body_bytes: int = 0
    idle: dict[trio.CancelScope, None] = field(default_factory=dict)
    stalled: dict[trio.CancelScope, int] = field(default_factory=dict)
    watched: dict[int, trio.CancelScope] = field(default_factory=dict)
    watch_wanted: trio.Event = field(default_factory=trio.Event)


class Connection:
    def __init__(self, sock: socket.socket, shared: Shared) -> None:
        self.sock = sock
        self.shared = shared
        self.h11 = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
        self.unsent = bytearray()
        self._body_bytes = 0
        self._deadline = 0.0
        self._received = 0
        self._fresh = True

    async def next_exchange(self) -> "Exchange":
        if not self._fresh:
            self.h11.start_next_cycle()
        self._received = len(self.h11.trailing_data[0])
        if self._received:
            await trio.lowlevel.checkpoint()
        elif not self._fresh:
            await self._wait_idle(trio.current_time() + KEEP_ALIVE_SECONDS)
        self._fresh = False
        self._deadline = trio.current_time() + REQUEST_SECONDS
        if not self._received:
            await self._receive()
        request = await self.next_event()
        if not isinstance(request, h11.Request):
            raise PeerGone
        if (
            self._received > MAX_HEAD_BYTES
            and self._received - len(self.h11.trailing_data[0]) > MAX_HEAD_BYTES
        ):
            raise HttpError(431, f"The headers are larger than {MAX_HEAD_BYTES} bytes.")
        return Exchange(self, request)

    async def next_event(self) -> object:
        try:
            while (event := self.h11.next_event()) is h11.NEED_DATA:
                await self._receive()
        except h11.RemoteProtocolError as error:
            # h11's own text may quote a header, and so a token.
            if error.error_status_hint == 431:
                raise HttpError(431, f"The headers are larger than {MAX_HEAD_BYTES} bytes.") from None
            raise HttpError(400, "The request is not valid HTTP/1.1.") from None
        return event

    async def _receive(self) -> None:
        if self._received > READ_BYTES:
            await trio.lowlevel.checkpoint()
        while (data := self._read_now()) is None:
            if self.h11.their_state is h11.IDLE:
                await self._wait_idle(self._deadline)
                continue
            with trio.move_on_at(self._deadline):
                await trio.lowlevel.wait_readable(self.sock)
                continue
            raise _too_slow()
        if not data and not self._received:
            raise PeerGone
        if trio.current_time() > self._deadline:
            raise _too_slow()
        self._received += len(data)
        self.h11.receive_data(data)

    def _read_now(self) -> bytes | None:
        try:
            return self.sock.recv(READ_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            raise PeerGone from None

    async def _wait_idle(self, deadline: float) -> None:
        """Wait for a request's head. The server ends this wait when it is full or closing."""
        with trio.move_on_at(deadline) as scope:
            self.shared.idle[scope] = None
            try:
                await trio.lowlevel.wait_readable(self.sock)
                return
            finally:
                self.shared.idle.pop(scope, None)
        raise _too_slow() if self._received and trio.current_time() >= deadline else PeerGone

    def hold_body(self, size: int) -> None:
        """Count this much as the present request's body; 0 when the request is over."""
        others = self.shared.body_bytes - self._body_bytes
        if others and size > READ_BYTES and others + size > MAX_HELD_BODY_BYTES:
            raise HttpError(503, "Too many large requests are under way. Try again shortly.")
        self.shared.body_bytes, self._body_bytes = others + size, size

    def write_now(self, data: bytes) -> None:
        """Write what the socket takes at once, and keep the rest for `flush`."""
        try:
            if self.unsent:
                self.unsent += data
                del self.unsent[: self.sock.send(self.unsent)]
            elif (sent := self.sock.send(data)) < len(data):
                self.unsent += memoryview(data)[sent:]
        except BlockingIOError:
            self.unsent = self.unsent or bytearray(data)
        except OSError:
            raise PeerGone from None

    async def flush(self) -> None:
        stalled = self.shared.stalled
        while stalled and sum(stalled.values()) + len(self.unsent) > MAX_STALLED_BYTES:
            oldest = next(iter(stalled))
            oldest.cancel()
            del stalled[oldest]
        with trio.move_on_after(REPLY_SECONDS) as scope:
            stalled[scope] = len(self.unsent)
            try:
                while self.unsent:
                    await trio.lowlevel.wait_writable(self.sock)
                    self.write_now(b"")
                return
            finally:
                stalled.pop(scope, None)
        raise PeerGone

    def head(self, status: int, headers: Headers, length: int | None) -> bytes:
        if self.h11.their_state is h11.SEND_BODY:
            # A refused request may have arrived whole; then the connection can serve another.
            with suppress(h11.RemoteProtocolError):
                while isinstance(self.h11.next_event(), h11.Data):
                    pass
        close = self.shared.closing or self.h11.their_state is not h11.DONE
        return self.h11.send(_response(status, tuple(headers), length, close))

    async def reply(self, status: int, body: bytes, headers: Headers, *, head_only: bool = False) -> None:
        head = self.head(status, headers, len(body))
        data = self.h11.send(h11.Data(body)) if body and not head_only else b""
        self.write_now(head + data + self.h11.send(_END))
        if self.unsent:
            await self.flush()

    async def linger(self) -> None:
        """Closing with unread input resets the connection, and the peer may lose the reply."""
        with suppress(OSError), trio.move_on_after(LINGER_SECONDS):
            self.sock.shutdown(socket.SHUT_WR)
            while self._read_now() != b"":
                await trio.lowlevel.wait_readable(self.sock)


class Exchange:
    """One request and its reply. Header names are in lower case; repeated headers are joined."""

    __slots__ = ("_body", "_connection", "headers", "method", "path", "query", "streaming")

    def __init__(self, connection: Connection, request: h11.Request) -> None:
        self._connection = connection
        self._body: bytes | None = None
        self.streaming = False
        self.method = request.method.decode()
        self.path, _, self.query = request.target.decode("latin-1").partition("?")
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in request.headers.raw_items():
            name, value = raw_name.decode().lower(), raw_value.decode("latin-1")
            if name in self.headers:
                value = self.headers[name] + ("; " if name == "cookie" else ", ") + value
            self.headers[name] = value
        if "transfer-encoding" in self.headers and "content-length" in self.headers:
            raise HttpError(400, "Send Content-Length or Transfer-Encoding, not both.")
        if not self.path.startswith("/"):
            with suppress(ValueError):
                self.path = urlsplit(self.path).path

    async def body(self, limit: int) -> bytes:
        """Raises HttpError(413) without reading more than `limit` bytes."""
        if self._body is not None:
            return self._body
        connection = self._connection
        if int(self.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        if connection.h11.they_are_waiting_for_100_continue:
            connection.write_now(connection.h11.send(h11.InformationalResponse(status_code=100, headers=[])))
        body = bytearray()
        while isinstance(event := await connection.next_event(), h11.Data):
            body += event.data
            if len(body) > limit:
                raise _too_large(limit)
            connection.hold_body(len(body))
        self._body = bytes(body)
        return self._body

    async def reply(self, status: int, body: bytes = b"", headers: Headers = ()) -> None:
        await self._connection.reply(status, body, headers, head_only=self.method == "HEAD")

    async def begin(self, status: int, headers: Headers) -> None:
        """Start a reply of unknown length, to go on with `send` and `end`."""
        self.streaming = True
        await self._write(self._connection.head(status, headers, None))

    async def send(self, chunk: bytes) -> None:
        if chunk:
            await self._write(self._connection.h11.send(h11.Data(chunk)))

    async def end(self, chunk: bytes = b"") -> None:
        last = self._connection.h11.send(h11.Data(chunk)) if chunk else b""
        await self._write(last + self._connection.h11.send(_END))

    def offer(self, chunk: bytes, headers: Headers) -> None:
        """Send a chunk that the peer can do without, beginning a 200 if need be. Never waits or fails."""
        connection = self._connection
        if len(connection.unsent) > MAX_OFFERED_BYTES:
            return
        head = b"" if self.streaming else connection.head(200, headers, None)
        self.streaming = True
        with suppress(PeerGone):
            connection.write_now(head + connection.h11.send(h11.Data(chunk)))

    @contextmanager
    def cancel_on_hangup(self) -> Iterator[None]:
        """Cancels the block, and raises PeerGone, soon after the peer closes the connection."""
        shared, fd = self._connection.shared, self._connection.sock.fileno()
        with trio.CancelScope() as scope:
            shared.watched[fd] = scope
            shared.watch_wanted.set()
            try:
                yield
                return
            finally:
                del shared.watched[fd]
        raise PeerGone

    async def _write(self, data: bytes) -> None:
        self._connection.write_now(data)
        if self._connection.unsent:
            await self._connection.flush()


@lru_cache(maxsize=512)
def _response(
    status: int, headers: tuple[tuple[str, str], ...], length: int | None, close: bool
) -> h11.Response:
    framing = [] if length is None else [("Content-Length", str(length))]
    if close:
        framing.append(("Connection", "close"))
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in (*headers, *framing)]
    return h11.Response(status_code=status, reason=_REASONS.get(status, ""), headers=encoded)


def _too_slow() -> HttpError:
    return HttpError(408, f"The request did not arrive within {REQUEST_SECONDS} seconds.")


def _too_large(limit: int) -> HttpError:
    return HttpError(413, f"The body is larger than {limit} bytes.")
