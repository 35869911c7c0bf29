"""One HTTP/1.1 connection of a server, over h11."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from http import HTTPStatus

import h11
import trio

from stdiobox.wire.direct import Hangups, Outbox

MAX_HEAD_BYTES = 64 * 1024
REQUEST_SECONDS = 30
KEEP_ALIVE_SECONDS = 75
REPLY_SECONDS = 60
LINGER_SECONDS = 2
READ_BYTES = 64 * 1024
# All replies that wait for slow readers together; beyond it the oldest is given up.
MAX_STALLED_BYTES = 128 * 1024 * 1024

# All request bodies in memory together. Small ones, and one alone, are always taken.
MAX_HELD_BODY_BYTES = 128 * 1024 * 1024

Headers = Iterable[tuple[str, str]]

_REASONS = {status.value: status.phrase for status in HTTPStatus}


class HttpError(Exception):
    """A request that gets this status and no further thought."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


class PeerGone(Exception):
    """Nothing more can be said on this connection."""


class Stage(Enum):
    NEW = auto()
    ASKED = auto()
    REPLYING = auto()
    # The reply is complete, and the connection can take another request.
    REUSABLE = auto()


@dataclass
class Shared:
    """What a server's connections have in common. Each dictionary is in order of age."""

    closing: bool = False
    body_bytes: int = 0
    idle: dict[socket.socket, trio.CancelScope] = field(default_factory=dict)
    stalled: dict[trio.CancelScope, int] = field(default_factory=dict)
    hangups: Hangups = field(default_factory=Hangups)


class Connection:
    def __init__(self, sock: socket.socket, shared: Shared) -> None:
        self.sock = sock
        self.shared = shared
        self.h11: h11.Connection
        self.outbox = Outbox(sock.fileno())
        self.stage = Stage.NEW
        self._body_bytes = 0
        self._deadline = 0.0
        self._received = 0

    async def next_request(self) -> h11.Request:
        early = b"" if self.stage is Stage.NEW else self.h11.trailing_data[0]
        # A parser for each request, because a whole reply does not pass through it: see `_whole_head`.
        self.h11 = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        self._received = len(early)
        if early:
            self.h11.receive_data(early)
            await trio.lowlevel.checkpoint()
        elif self.stage is not Stage.NEW:
            await self._wait_idle(trio.current_time() + KEEP_ALIVE_SECONDS)
        self.stage = Stage.ASKED
        self._deadline = trio.current_time() + REQUEST_SECONDS
        if not early:
            await self._receive()
        request = await self.next_event()
        if not isinstance(request, h11.Request):
            raise PeerGone
        if (
            self._received > MAX_HEAD_BYTES
            and self._received - len(self.h11.trailing_data[0]) > MAX_HEAD_BYTES
        ):
            raise HttpError(431, f"The headers are larger than {MAX_HEAD_BYTES} bytes.")
        return request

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
        if self._received and trio.current_time() > self._deadline:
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
        """Wait for a request's head. A server that is full or closing ends the wait early."""
        with trio.move_on_at(deadline) as self.shared.idle[self.sock]:
            try:
                return await trio.lowlevel.wait_readable(self.sock)
            finally:
                self.shared.idle.pop(self.sock, None)
        raise _too_slow() if self._received and trio.current_time() >= deadline else PeerGone

    def hold_body(self, size: int) -> None:
        """Count this much as the present request's body; 0 when the request is over."""
        others = self.shared.body_bytes - self._body_bytes
        if others and size > READ_BYTES and others + size > MAX_HELD_BODY_BYTES:
            raise HttpError(503, "Too many large requests are under way. Try again shortly.")
        self.shared.body_bytes, self._body_bytes = others + size, size

    async def write(self, data: bytes) -> None:
        outbox, stalled = self.outbox, self.shared.stalled
        outbox.put(data)
        if outbox.unsent_bytes:
            while stalled and sum(stalled.values()) + outbox.unsent_bytes > MAX_STALLED_BYTES:
                oldest = next(iter(stalled))
                oldest.cancel()
                del stalled[oldest]
            with trio.move_on_after(REPLY_SECONDS) as scope:
                stalled[scope] = outbox.unsent_bytes
                try:
                    await outbox.flush()
                finally:
                    stalled.pop(scope, None)
        if outbox.unsent_bytes or outbox.broken:
            raise PeerGone

    async def reply(
        self, status: int, body: bytes, headers: Headers, *, head_only: bool, last: bool = False
    ) -> None:
        close = self._must_close() or last
        head = _whole_head(status, tuple(headers), len(body), close)
        self.stage = Stage.REPLYING
        await self.write(head if head_only else head + body)
        if not close:
            self.stage = Stage.REUSABLE

    def stream_head(self, status: int, headers: Headers) -> bytes:
        self.stage = Stage.REPLYING
        return self.h11.send(_response(status, headers, self._must_close()))

    def stream_end(self) -> bytes:
        data = self.h11.send(h11.EndOfMessage())
        if self.h11.our_state is h11.DONE:
            self.stage = Stage.REUSABLE
        return data

    def _must_close(self) -> bool:
        if self.h11.their_state is h11.SEND_BODY:
            # A refused request may have arrived whole; then the connection can serve another.
            with suppress(h11.RemoteProtocolError):
                while isinstance(self.h11.next_event(), h11.Data):
                    pass
        return self.shared.closing or self.h11.their_state is not h11.DONE

    async def linger(self) -> None:
        """Closing with unread input resets the connection, and the peer may lose the reply."""
        with suppress(OSError), trio.move_on_after(LINGER_SECONDS):
            self.sock.shutdown(socket.SHUT_WR)
            while self._read_now() != b"":
                await trio.lowlevel.wait_readable(self.sock)


@lru_cache(maxsize=512)
def _whole_head(status: int, headers: tuple[tuple[str, str], ...], length: int, close: bool) -> bytes:
    """h11 checks and writes each distinct head once, and not for every reply."""
    writer = h11.Connection(h11.SERVER)
    return writer.send(_response(status, (*headers, ("Content-Length", str(length))), close))


def _response(status: int, headers: Headers, close: bool) -> h11.Response:
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers]
    closing = [(b"Connection", b"close")] if close else []
    return h11.Response(status_code=status, reason=_REASONS.get(status, ""), headers=encoded + closing)


def _too_slow() -> HttpError:
    return HttpError(408, f"The request did not arrive within {REQUEST_SECONDS} seconds.")
