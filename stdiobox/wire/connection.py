"""One HTTP/1.1 connection of a server, over h11."""

import math
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from http import HTTPStatus

import h11
import trio

from stdiobox.budgets import MIB, Budget, Hold
from stdiobox.wire.direct import Alarms, Hangups, Outbox, interrupter, receive_now
from stdiobox.wire.unread import Reader, cut, unread_budget
from stdiobox.wire.waits import Waits

MAX_HEAD_BYTES = 64 * 1024
REQUEST_SECONDS = 30
KEEP_ALIVE_SECONDS = 75
REPLY_SECONDS = 60
LINGER_SECONDS = 2
READ_BYTES = 64 * 1024
# All request bodies in memory together. Small ones are always taken.
MAX_HELD_BODY_BYTES = 128 * MIB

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


class Phase(Enum):
    NEW = auto()
    ASKED = auto()
    REPLYING = auto()
    # The reply is complete, and the connection can take another request.
    REUSABLE = auto()


@dataclass
class Shared:
    """What a server's connections have in common."""

    closing: bool = False
    bodies: Budget = field(default_factory=lambda: Budget(MAX_HELD_BODY_BYTES))
    unread: Budget = field(default_factory=unread_budget)
    waits: Waits = field(default_factory=Waits)
    alarms: Alarms = field(default_factory=Alarms)
    hangups: Hangups = field(default_factory=Hangups)


class Connection:
    def __init__(self, sock: socket.socket, shared: Shared) -> None:
        self.sock = sock
        self.shared = shared
        self.h11: h11.Connection
        self.outbox = Outbox(sock.fileno())
        self.phase = Phase.NEW
        # Whose token the present request has shown, or between requests the last one.
        self.sender: str | None = None
        self._large_body: Hold | None = None
        # Whether `whole_body` has taken the rest of the request, of which h11 then knows nothing.
        self._is_whole = False
        self._deadline = 0.0
        self._received = 0
        self._end_idle = interrupter(sock)

    async def next_request(self) -> h11.Request:
        data: bytes | None
        self._received = 0
        if self.phase is Phase.NEW:
            data = receive_now(self.sock, READ_BYTES)
        elif not self._is_whole and (data := self.h11.trailing_data[0]):
            await trio.lowlevel.checkpoint()
        else:
            await self._wait_idle(trio.current_time() + KEEP_ALIVE_SECONDS)
            data = receive_now(self.sock, READ_BYTES)
        if data == b"":
            raise PeerGone
        # A parser for each request, because a whole reply does not pass through it: see `_whole_head`.
        self.h11 = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        self.phase, self._is_whole, self._deadline = Phase.ASKED, False, 0.0
        if data:
            self._received = len(data)
            self.h11.receive_data(data)
        request = await self.next_event()
        if not isinstance(request, h11.Request):
            raise PeerGone
        self.sender = None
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

    def whole_body(self, length: int) -> bytes | None:
        """A body that came with its head, and is all that came. h11 has judged its framing."""
        if len(body := self.h11.trailing_data[0]) != length:
            return None
        self._is_whole = True
        return body

    @property
    def has_unread_input(self) -> bool:
        return not self._is_whole and self.h11.their_state in (h11.SEND_BODY, h11.ERROR)

    async def _receive(self) -> None:
        self._deadline = self._deadline or trio.current_time() + REQUEST_SECONDS
        if self._received > READ_BYTES:
            await trio.lowlevel.checkpoint()
        while (data := receive_now(self.sock, READ_BYTES)) is None:
            if self.h11.their_state is h11.IDLE:
                await self._wait_idle(self._deadline)
                continue
            with self.waiting(self._deadline):
                await trio.lowlevel.wait_readable(self.sock)
                continue
            raise _too_slow() if trio.current_time() >= self._deadline else PeerGone
        if not data and not self._received:
            raise PeerGone
        if self._received and trio.current_time() > self._deadline:
            raise _too_slow()
        self._received += len(data)
        self.h11.receive_data(data)

    async def _wait_idle(self, deadline: float) -> None:
        """Wait for a request's head. A server that is full or closing ends the wait early."""
        waits, alarms, end = self.shared.waits, self.shared.alarms, self._end_idle
        waits.add(end, self.sender, idle=True)
        alarms.set(end, deadline)
        try:
            await trio.lowlevel.wait_readable(self.sock)
        except trio.ClosedResourceError:
            raise _too_slow() if self._received and trio.current_time() >= deadline else PeerGone from None
        finally:
            alarms.clear(end)
            waits.remove(end, self.sender)

    @contextmanager
    def waiting(self, deadline: float = math.inf) -> Iterator[None]:
        """The block is left at the deadline, or earlier when a full server needs the connection."""
        waits, sender = self.shared.waits, self.sender
        with trio.move_on_at(deadline) as scope:
            waits.add(scope.cancel, sender, idle=False)
            try:
                yield
            finally:
                waits.remove(scope.cancel, sender)

    @property
    def reader(self) -> Reader:
        return Reader(self.shared.unread, self.sender or "")

    def hold_body(self, size: int) -> None:
        """Count at least this much as the present request's body."""
        if size <= READ_BYTES:
            return
        body = self._large_body = self._large_body or Hold(self.shared.bodies, self.sender or "")
        if (size := body.budget.counted(size)) <= body.amount:
            return
        if not body.budget.fits(body.owner, size - body.amount):
            raise HttpError(503, "Too many large requests are under way. Try again shortly.")
        body.resize(size)

    def release_body(self) -> None:
        if self._large_body:
            self._large_body.resize(0)
            self._large_body = None

    async def write(self, *parts: bytes) -> None:
        outbox = self.outbox
        outbox.put(*parts)
        if outbox.unsent_bytes:
            with self.waiting():
                await self.reader.deliver(outbox, max(outbox.unsent_bytes, *map(len, parts)), REPLY_SECONDS)
            if outbox.unsent_bytes:
                cut(outbox, "the box is out of connections")
        if outbox.broken:
            raise PeerGone

    async def reply(
        self, status: int, body: bytes, headers: Headers, *, head_only: bool, last: bool = False
    ) -> None:
        close = self._must_close() or last
        head = _whole_head(status, tuple(headers), len(body), close)
        self.phase = Phase.REPLYING
        await self.write(head, b"" if head_only else body)
        if not close:
            self.phase = Phase.REUSABLE

    def stream_head(self, status: int, headers: Headers) -> bytes:
        self.phase = Phase.REPLYING
        return self.h11.send(_response(status, headers, self._must_close()))

    def stream_end(self) -> bytes:
        data = self.h11.send(h11.EndOfMessage())
        if self.h11.our_state is h11.DONE:
            self.phase = Phase.REUSABLE
        return data

    def _must_close(self) -> bool:
        if self._is_whole:
            return self.shared.closing
        if self.h11.their_state is h11.SEND_BODY:
            # A refused request may have arrived whole; then the connection can serve another.
            with suppress(h11.RemoteProtocolError):
                while isinstance(self.h11.next_event(), h11.Data):
                    pass
        return self.shared.closing or self.h11.their_state is not h11.DONE

    async def linger(self) -> None:
        """Closing with unread input resets the connection, and the peer may lose the reply."""
        with suppress(OSError), self.waiting(trio.current_time() + LINGER_SECONDS):
            self.sock.shutdown(socket.SHUT_WR)
            while receive_now(self.sock, READ_BYTES) != b"":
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
