"""Turning secrets in a byte stream back into placeholders, however the stream is cut. No I/O."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from stdiobox import slices
from stdiobox.egress import spellings
from stdiobox.egress.spellings import BREAK_SO_FAR, LINE_BREAK, MAX_SPELLING_BYTES
from stdiobox.masking import MIN_MASKED_CHARS
from stdiobox.secret_parts import parts_of
from stdiobox.tasks import in_lane

T = TypeVar("T")

# A regular expression finds a secret's first characters; the rest is compared in Python.
LEAD_CHARS = 4
WINDOW_STEP_BYTES = 4096
# A line that ends in this much base64 may go on in the next.
MIN_WRAPPED_CHARS = 16
MAX_BREAK_BYTES = 40
MAX_ENCODED_PARTS = 8

_ALPHANUMERIC_RUN = re.compile(rb"[A-Za-z0-9]*")
_WRAPPED_END = re.compile(rb"[\w+/-]{%d}(?:&#13;|&#x0?[Dd];)?\r?[\r\n]\Z" % MIN_WRAPPED_CHARS)


@dataclass(frozen=True)
class _Needle:
    # For each character of the secret, the ways in which it can be written.
    spellings: tuple[tuple[bytes, ...], ...]
    replacement: bytes
    # It is base64, which may be broken into lines.
    wraps: bool

    def walk(self, data: bytes, start: int) -> tuple[int, bool]:
        """Where the longest match from `start` ends (0 for none), and whether more data could make one."""
        positions, open_ended = {start}, False
        for number, ways in enumerate(self.spellings):
            if self.wraps and number:
                open_ended = open_ended or any(BREAK_SO_FAR.fullmatch(data, at) for at in positions)
                positions |= {found.end() for at in positions if (found := LINE_BREAK.match(data, at))}
            for at in positions:
                if len(data) - at < MAX_SPELLING_BYTES:
                    rest = data[at:]
                    open_ended = open_ended or any(way != rest and way.startswith(rest) for way in ways)
            alive = (at for at in positions if data.startswith(ways, at))
            positions = {at + len(way) for at in alive for way in ways if data.startswith(way, at)}
            if not positions:
                break
        return max(positions, default=0), open_ended


class Patterns:
    """Secrets with their placeholders: plain, JSON-, URL- or HTML-escaped, and inside base64."""

    def __init__(
        self,
        pairs: Iterable[tuple[bytes, bytes]],
        encoded: Iterable[tuple[bytes, bytes]] = (),
        owner: str = "",
    ) -> None:
        """Each pair is a secret and what replaces it. Those in `encoded` are base64 already."""
        self._owner = owner
        whole = [pair for pair in pairs if len(pair[0].decode()) >= MIN_MASKED_CHARS]
        parts = [
            (part.encode(), placeholder)
            for secret, placeholder in whole
            for part in parts_of(secret.decode())
            if len(part) >= MIN_MASKED_CHARS
        ]
        # The lines of a key are many, and are sought only as they are.
        short = [pair for pair in parts if len(parts) <= MAX_ENCODED_PARTS]
        self._plain = dict([*parts, *whole])
        self._base64 = dict(
            [*(form for pair in short + whole for form in spellings.in_base64(*pair)), *encoded]
        )
        self._plain_anchors, self._base64_anchors = _anchors(self._plain), _anchors(self._base64)
        longest = max(map(len, [*self._plain, *self._base64]), default=0) * MAX_SPELLING_BYTES
        # No secret is longer than this in any spelling. It is rounded so that it does not tell a length.
        self.window = -(-longest // WINDOW_STEP_BYTES) * WINDOW_STEP_BYTES

    def may_hold(self, data: bytes) -> bool:
        """Whether the longest run of letters and digits of some secret is there.

        Comparing character by character takes longer the more of a guess is right, and a child could time
        that. It starts only on this evidence, which no guess produces.
        """
        if not self._plain and not self._base64:
            return False
        forms = {data, spellings.with_plain_alphanumerics(data)}
        joined = [spellings.without_line_breaks(form) for form in forms]
        return any(anchor in form for form in forms for anchor in self._plain_anchors) or any(
            anchor in form for form in joined for anchor in self._base64_anchors
        )

    async def aside(self, work: Callable[..., T], *arguments: object) -> T:
        """For all that may `split`: a short text full of a secret's first characters takes it seconds."""
        return await in_lane("scrubbing", work, *arguments, owner=self._owner)

    async def scrubbed(self, data: bytes) -> bytes:
        return await self.aside(self.scrub, data) if self.may_hold(data) else data

    def scrub(self, data: bytes) -> bytes:
        return self.split(data, final=True)[0] if self.may_hold(data) else data

    def split(self, data: bytes, *, final: bool) -> tuple[bytes, bytes]:
        """The scrubbed start of `data`, and the raw tail that could begin a secret."""
        clean: list[bytes] = []
        copied = at = 0
        while found := self._candidate(data, at, final):
            slices.pause()
            start, at = found.start(), found.start() + 1
            walks = [
                (*needle.walk(data, start), needle.replacement) for needle in self._needles_at(data, start)
            ]
            if not final and any(open_ended for _, open_ended, _ in walks):
                return b"".join([*clean, data[copied:start]]), data[start:]
            end, _, replacement = max(walks, default=(0, False, b""))
            if end:
                clean += [data[copied:start], replacement]
                copied = at = end
        return b"".join([*clean, data[copied:]]), b""

    def _candidate(self, data: bytes, at: int, final: bool) -> re.Match[bytes] | None:
        found = self._lead.search(data, at)
        edge = len(data) - LEAD_CHARS * MAX_SPELLING_BYTES - MAX_BREAK_BYTES
        if final or (found and found.start() < edge):
            return found
        return self._first.search(data, max(at, edge))

    def _needles_at(self, data: bytes, start: int) -> list[_Needle]:
        """Letters and digits stand for themselves, which rules out most needles at little cost."""
        run = _ALPHANUMERIC_RUN.match(data, start, start + MIN_MASKED_CHARS)
        assert run is not None
        needles = self._by_start.get(run[0], [])
        if len(data) - start < MAX_SPELLING_BYTES:
            return needles
        return [needle for needle in needles if data.startswith(needle.spellings[0], start)]

    # What follows is made when a reply first needs it, which most never do.
    @cached_property
    def _needles(self) -> list[_Needle]:
        return [
            _Needle(tuple(map(spellings.of_char, secret.decode())), replacement, secret not in self._plain)
            for secret, replacement in (self._base64 | self._plain).items()
        ]

    @cached_property
    def _by_start(self) -> dict[bytes, list[_Needle]]:
        found: dict[bytes, list[_Needle]] = {}
        for secret, needle in zip(self._base64 | self._plain, self._needles, strict=True):
            for start in {secret[:length] for length in range(MIN_MASKED_CHARS + 1)}:
                found.setdefault(start, []).append(needle)
        return found

    @cached_property
    def _lead(self) -> re.Pattern[bytes]:
        return _any_of({lead for needle in self._needles for lead in _leads(needle)})

    @cached_property
    def _first(self) -> re.Pattern[bytes]:
        return _any_of({re.escape(way[:1]) for each in self._needles for way in each.spellings[0]})


class Scrubber:
    """One stream.

    While data flows, it keeps back the end of the unfinished line whatever that holds. Were it to keep only
    what begins a secret, a child could have its guesses echoed and read the secret off the chunk sizes,
    one character at a time. A line is unfinished too when it ends like wrapped base64. An SSE event ends
    with an empty line, so it is never kept waiting.
    """

    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        # Kept back, in this order: what is scrubbed already, and what is not.
        self._clean = b""
        self._raw = b""
        # How many bytes `pause` might give.
        self.backlog = 0

    async def take(self, data: bytes, *, last: bool) -> bytes:
        """`feed` or `finish`, off the loop if there is anything to search for."""
        step = self.finish if last else self.feed
        if self._patterns.may_hold(self._raw + data):
            return await self._patterns.aside(step, data)
        return step(data, search=False)

    def feed(self, data: bytes, *, search: bool = True) -> bytes:
        clean, raw = self._clean, self._raw + data
        if search and self._patterns.may_hold(raw):
            scrubbed, raw = self._patterns.split(raw, final=False)
            clean += scrubbed
        # No whole secret is left in `raw`, and one that has only begun lies beyond the cut.
        kept = clean + raw
        cut = _end_of_lines(kept, max(0, len(kept) - self._patterns.window))
        self._clean, self._raw = clean[cut:], raw[max(0, cut - len(clean)) :]
        self.backlog = len(kept) - cut
        return kept[:cut]

    def pause(self) -> bytes:
        """The sender is slow: give up all but a tail that could begin a secret."""
        scrubbed, self._raw = self._patterns.split(self._raw, final=False)
        clean, self._clean, self.backlog = self._clean, b"", 0
        return clean + scrubbed

    def finish(self, data: bytes = b"", *, search: bool = True) -> bytes:
        clean, raw = self._clean, self._raw + data
        self._clean, self._raw, self.backlog = b"", b"", 0
        return clean + (self._patterns.scrub(raw) if search else raw)


def _end_of_lines(data: bytes, earliest: int) -> int:
    """Where the last line ends that does not go on in the next."""
    end = len(data)
    while (end := max(data.rfind(b"\n", earliest, end), data.rfind(b"\r", earliest, end)) + 1) > earliest:
        if not (wrapped := _WRAPPED_END.search(data, max(0, end - MAX_BREAK_BYTES), end)):
            return end
        end = wrapped.start()
    return earliest


def _anchors(secrets: Iterable[bytes]) -> set[bytes]:
    return {max(_ALPHANUMERIC_RUN.findall(secret), key=len) for secret in secrets}


def _leads(needle: _Needle) -> Iterator[bytes]:
    # Each alternative starts with a literal, which lets `re` skip ahead by a character set.
    first, *following = needle.spellings[:LEAD_CHARS]
    gap = b"(?:%b)?" % LINE_BREAK.pattern if needle.wraps else b""
    rest = b"".join(gap + b"(?:%b)" % b"|".join(_loosely(ways)) for ways in following)
    by_start: dict[bytes, list[bytes]] = {}
    for way in first:
        by_start.setdefault(way[:1], []).append(re.escape(way[1:]))
    return (re.escape(start) + b"(?:%b)" % b"|".join(ends) + rest for start, ends in by_start.items())


def _loosely(ways: Iterable[bytes]) -> set[bytes]:
    """Any entity will do here: they are many, and a short pattern is quicker to make."""
    return {
        rb"(?:&|\\u0026)(?:amp;)?#?\w+;" if way.endswith(b";") and way[1:] else re.escape(way) for way in ways
    }


def _any_of(alternatives: Iterable[bytes]) -> re.Pattern[bytes]:
    return re.compile(b"|".join(alternatives) or b"(?!)")
