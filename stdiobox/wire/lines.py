"""Cutting a byte stream into lines. Only byte 0x0A ends one."""

from codecs import BOM_UTF8
from dataclasses import dataclass


@dataclass(frozen=True)
class Overlong:
    """A line passed the limit. `head` is its start; the rest is dropped as it arrives."""

    head: bytes


class LineFramer:
    """Gives the same lines however the stream is cut, in linear time, holding at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._parts: list[bytes] = []
        self._size = 0
        self._skipping = False

    @property
    def held_bytes(self) -> int:
        return 0 if self._skipping else self._size

    def feed(self, data: bytes) -> list[bytes | Overlong]:
        """The lines that `data` completes, without BOM or line end. Blank lines are left out."""
        found: list[bytes | Overlong] = []
        first, last = data.find(b"\n"), data.rfind(b"\n")
        if first >= 0:
            self._take(data[:first], found)
            self._end_line(found)
        if first < last:
            found += self._whole_lines(data[first + 1 : last])
        if last + 1 < len(data):
            self._take(data[last + 1 :], found)
        return found

    def finish(self) -> list[bytes | Overlong]:
        """The last line, when the stream ends without a line end."""
        return self.feed(b"\n")

    def _whole_lines(self, data: bytes) -> list[bytes | Overlong]:
        """A flood of blank lines costs no step in Python."""
        lines, limit = data.split(b"\n"), self._limit
        return [
            Overlong(line[:limit]) if len(line) > limit else text
            for line in (lines if len(data) > limit else filter(bytes.strip, lines))
            if (text := line.removeprefix(BOM_UTF8).removesuffix(b"\r")).strip() or len(line) > limit
        ]

    def _take(self, piece: bytes, found: list[bytes | Overlong]) -> None:
        if self._skipping:
            return
        self._parts.append(piece)
        self._size += len(piece)
        if self._size > self._limit:
            found.append(Overlong(b"".join(self._parts)[: self._limit]))
            self._parts, self._skipping = [], True

    def _end_line(self, found: list[bytes | Overlong]) -> None:
        line = b"".join(self._parts).removeprefix(BOM_UTF8).removesuffix(b"\r")
        self._parts, self._size, self._skipping = [], 0, False
        if line and not line.isspace():
            found.append(line)
