"""Cutting a byte stream into lines. Only byte 0x0A ends one."""

from codecs import BOM_UTF8
from dataclasses import dataclass

KEPT_END_BYTES = 256


@dataclass(frozen=True)
class Overlong:
    """A line passed the limit. `head` is its start; the rest is dropped as it arrives."""

    head: bytes


@dataclass(frozen=True)
class OverlongEnd(Overlong):
    """That line has ended too. Only a framer that `tells_ends` gives this, after the `Overlong`."""

    tail: bytes


class LineFramer:
    """Gives the same lines however the stream is cut, in linear time, holding at most `limit` bytes."""

    def __init__(self, limit: int, *, tells_ends: bool = False) -> None:
        self._tells_ends = tells_ends
        self._head = self._tail = b""
        self._limit = limit
        self._parts: list[bytes] = []
        self._size = 0
        self._skipping = False

    @property
    def held_bytes(self) -> int:
        return 0 if self._skipping else self._size

    @property
    def skipped_bytes(self) -> int:
        return max(0, self._size - self._limit)

    def feed(self, data: bytes) -> list[bytes | Overlong]:
        """The lines that `data` completes, without BOM or line end. Blank lines are left out."""
        found: list[bytes | Overlong] = []
        first, last = data.find(b"\n"), data.rfind(b"\n")
        if first >= 0:
            self._take(data[:first], found)
            self._end_line(found)
        if first < last:
            self._whole_lines(data[first + 1 : last], found)
        if last + 1 < len(data):
            self._take(data[last + 1 :], found)
        return found

    def finish(self) -> list[bytes | Overlong]:
        """The last line, when the stream ends without a line end."""
        return self.feed(b"\n")

    def _whole_lines(self, data: bytes, found: list[bytes | Overlong]) -> None:
        if len(data) <= self._limit:
            # A flood of blank lines costs no step in Python.
            lines = map(_bare, filter(bytes.strip, data.split(b"\n")))
            found.extend(line for line in lines if line.strip())
            return
        for line in filter(None, data.split(b"\n")):
            self._take(line, found)
            self._end_line(found)

    def _take(self, piece: bytes, found: list[bytes | Overlong]) -> None:
        self._size += len(piece)
        if self._skipping:
            self._tail = (self._tail + piece[-KEPT_END_BYTES:])[-KEPT_END_BYTES:]
            return
        self._parts.append(piece)
        if self._size > self._limit:
            line, self._parts, self._skipping = b"".join(self._parts), [], True
            self._head, self._tail = line[:KEPT_END_BYTES].removeprefix(BOM_UTF8), line[-KEPT_END_BYTES:]
            found.append(Overlong(line[: self._limit]))

    def _end_line(self, found: list[bytes | Overlong]) -> None:
        if self._skipping and self._tells_ends:
            found.append(OverlongEnd(self._head, self._tail))
        line = _bare(b"".join(self._parts))
        self._parts, self._size, self._skipping = [], 0, False
        if line and not line.isspace():
            found.append(line)


def _bare(line: bytes) -> bytes:
    return line.removeprefix(BOM_UTF8).removesuffix(b"\r")
