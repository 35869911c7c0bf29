"""An HTTP request and its reply, as a handler sees them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import h11
import trio

from stdiobox.wire.connection import Connection, Headers, HttpError, PeerGone
from stdiobox.wire.unread import Reader

__all__ = ["JSON", "Exchange", "Headers", "HttpError", "PeerGone"]

JSON = (("Content-Type", "application/json"),)


class Exchange:
    """One request and its reply. Header names are in lower case; repeated headers are joined."""

    __slots__ = ("_body", "_connection", "_has_replied", "headers", "method", "path", "query", "streaming")

    def __init__(self, connection: Connection, request: h11.Request) -> None:
        self._connection = connection
        self._body: bytes | None = None
        self.streaming = self._has_replied = False
        self.method = request.method.decode()
        self.path, _, self.query = request.target.decode("latin-1").partition("?")
        lines = request.headers.raw_items()
        self.headers = {name.lower().decode(): value.decode("latin-1") for name, value in lines}
        if len(self.headers) < len(lines):
            self.headers = _joined(lines)
        if "transfer-encoding" in self.headers and "content-length" in self.headers:
            raise HttpError(400, "Send Content-Length or Transfer-Encoding, not both.")
        if not self.path.startswith("/"):
            with suppress(ValueError):
                self.path = urlsplit(self.path).path

    @contextmanager
    def as_stranger(self) -> Iterator[None]:
        """Around a wait to learn who sent this. Raises PeerGone when a full server needs the connection."""
        with self._connection.waiting():
            yield
            return
        raise PeerGone

    def sent_by(self, sender: str) -> None:
        """The request has shown a valid token. From here on it counts against this sender's shares."""
        self._connection.sender = sender

    @property
    def reader(self) -> Reader:
        return self._connection.reader

    async def body(self, limit: int) -> bytes:
        """Raises HttpError(413) without reading more than `limit` bytes."""
        if self._body is not None:
            return self._body
        connection = self._connection
        if (announced := int(self.headers.get("content-length", 0))) > limit:
            raise _too_large(limit)
        stays_open = connection.h11.their_http_version == b"1.1" and (
            "close" not in self.headers.get("connection", "").lower()
        )
        if announced and stays_open and (whole := connection.whole_body(announced)):
            self._body = whole
            return whole
        connection.hold_body(announced)
        if connection.h11.they_are_waiting_for_100_continue:
            connection.outbox.put(connection.h11.send(h11.InformationalResponse(status_code=100, headers=[])))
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
        self._has_replied = True

    async def refuse_method(self, allowed: str) -> None:
        await self.reply(405, b'{"error":"method_not_allowed"}', (*JSON, ("Allow", allowed)))

    async def begin(self, status: int, headers: Headers) -> None:
        """Start a reply of unknown length, to go on with `send` and `end`."""
        self.streaming = True
        await self._connection.write(self._connection.stream_head(status, headers))

    async def send(self, chunk: bytes) -> None:
        if chunk:
            await self._connection.write(*self._framed(chunk))

    async def end(self, chunk: bytes = b"") -> None:
        await self._connection.write(*self._framed(chunk), self._connection.stream_end())
        self._has_replied = True

    def _framed(self, chunk: bytes) -> list[bytes]:
        return (self._connection.h11.send_with_data_passthrough(h11.Data(chunk)) if chunk else None) or []

    def send_or_drop(self, chunk: bytes, headers: Headers) -> None:
        """Send a chunk that the peer can do without, beginning a 200 if need be. Never waits or fails."""
        connection = self._connection
        if connection.outbox.is_behind:
            return
        head = b"" if self.streaming else connection.stream_head(200, headers)
        self.streaming = True
        connection.outbox.put(head + connection.h11.send(h11.Data(chunk)))

    @contextmanager
    def cancel_on_hangup(self) -> Iterator[None]:
        """Cancels the block, and raises PeerGone, soon after the peer hangs up without its whole reply."""
        hangups, fd = self._connection.shared.hangups, self._connection.sock.fileno()
        with trio.CancelScope() as scope:
            hangups.watch(fd, lambda: self._has_replied or scope.cancel())
            try:
                yield
            finally:
                hangups.forget(fd)
            return
        raise PeerGone


def _joined(lines: list[tuple[bytes, bytes]]) -> dict[str, str]:
    values = defaultdict(list)
    for name, value in lines:
        values[name.lower().decode()].append(value.decode("latin-1"))
    return {name: ("; " if name == "cookie" else ", ").join(each) for name, each in values.items()}


def _too_large(limit: int) -> HttpError:
    return HttpError(413, f"The body is larger than {limit} bytes.")
