"""Server-sent events, as far as MCP uses them."""

import re
from codecs import BOM_UTF8
from dataclasses import dataclass

_LINE_END = re.compile(rb"\r\n|\r|\n")


class EventTooLarge(Exception):
    pass


@dataclass(frozen=True)
class Event:
    data: bytes
    name: str = "message"
    id: str | None = None


def encode(data: bytes) -> bytes:
    """One `message` event. Every kind of line end in `data` starts a new `data:` line."""
    if b"\n" in data or b"\r" in data:
        data = _LINE_END.sub(b"\ndata: ", data)
    return b"event: message\ndata: %b\n\n" % data


class EventParser:
    """Gives each event when its blank line arrives, however the stream is cut."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._fields: dict[bytes, str] = {}
        self._size = 0
        self._after_cr = False
        # For a client that resumes: both may come in a block that has no data, and so is no event.
        self.last_id: str | None = None
        self.retry_ms: int | None = None

    def feed(self, chunk: bytes) -> list[Event]:
        """Raises EventTooLarge once one event passes `limit` bytes."""
        if not chunk:
            return []
        # A CRLF that is cut in two is still one line end.
        skip = self._after_cr and chunk.startswith(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        *lines, rest = _LINE_END.split(chunk[1:] if skip else chunk)
        events: list[Event] = []
        for line in lines:
            self._hold(line)
            self._end_line(events)
        self._hold(rest)
        return events

    def _hold(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._size > self._limit:
            raise EventTooLarge(f"an event is larger than {self._limit} bytes")
        self._line.append(piece)

    def _end_line(self, events: list[Event]) -> None:
        line = b"".join(self._line).removeprefix(BOM_UTF8)
        self._line = []
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data.append(value)
        elif name in (b"event", b"id"):
            self._fields[name] = value.decode(errors="replace")
        elif name == b"retry" and value.isdigit():
            self.retry_ms = int(value.lstrip(b"0")[:12] or 0)
        elif not line:
            self.last_id = self._fields.get(b"id", self.last_id)
            if self._data:
                kind = self._fields.get(b"event") or "message"
                events.append(Event(b"\n".join(self._data), kind, self._fields.get(b"id")))
            self._data, self._fields, self._size = [], {}, 0
