"""Turning secrets in a byte stream back into placeholders, however the stream is cut. No I/O."""

import html
import json
import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import quote_plus

from stdiobox.masking import MIN_MASKED_CHARS

# A regular expression finds a secret's first characters; the rest is compared in Python.
LEAD_CHARS = 4
# A character outside the BMP, with its four bytes URL-escaped twice.
MAX_SPELLING_BYTES = 20
WINDOW_STEP_BYTES = 4096

_ALPHANUMERIC_RUN = re.compile(rb"[A-Za-z0-9]*")
_ALPHANUMERIC_CODE = rb"(3[0-9]|[46][1-9a-fA-F]|[57][0-9aA])"
# Two patterns, since `re` is many times faster when it can look for one literal first.
_ALPHANUMERIC_ESCAPES = (re.compile(rb"%" + _ALPHANUMERIC_CODE), re.compile(rb"\\u00" + _ALPHANUMERIC_CODE))


@dataclass(frozen=True)
class _Needle:
    # For each character of the secret, the ways in which it can be written.
    spellings: tuple[tuple[bytes, ...], ...]
    replacement: bytes

    def walk(self, data: bytes, start: int) -> tuple[int, bool]:
        """Where the longest match from `start` ends (0 for none), and whether more data could make one."""
        positions, open_ended = {start}, False
        for ways in self.spellings:
            for at in positions:
                if len(data) - at < MAX_SPELLING_BYTES:
                    rest = data[at:]
                    open_ended = open_ended or any(way != rest and way.startswith(rest) for way in ways)
            positions = {at + len(way) for at in positions for way in ways if data.startswith(way, at)}
            if not positions:
                break
        return max(positions, default=0), open_ended


class Patterns:
    """Secrets with their placeholders: plain, JSON-, URL- or HTML-escaped, and inside base64."""

    def __init__(
        self, pairs: Iterable[tuple[bytes, bytes]], encoded: Iterable[tuple[bytes, bytes]] = ()
    ) -> None:
        """Each pair is a secret and what replaces it. Those in `encoded` are base64 already."""
        plain = [pair for pair in pairs if len(pair[0].decode()) >= MIN_MASKED_CHARS]
        inside = [form for pair in plain for form in zip(*map(_in_base64, pair), strict=True)]
        replacements = dict([*inside, *encoded, *plain])
        self._needles = [
            _Needle(tuple(map(_spellings, secret.decode())), replacement)
            for secret, replacement in replacements.items()
        ]
        self._anchors = {max(_ALPHANUMERIC_RUN.findall(secret), key=len) for secret in replacements}
        longest = max((len(needle.spellings) for needle in self._needles), default=0) * MAX_SPELLING_BYTES
        # No secret is longer than this in any spelling. It is rounded so that it does not tell a length.
        self.window = -(-longest // WINDOW_STEP_BYTES) * WINDOW_STEP_BYTES
        self._lead = _any_of(lead for needle in self._needles for lead in _leads(needle))
        self._first = _any_of({re.escape(way[:1]) for each in self._needles for way in each.spellings[0]})

    def may_hold(self, data: bytes) -> bool:
        """Whether the longest run of letters and digits of some secret is there.

        Comparing character by character takes longer the more of a guess is right, and a child could time
        that. It starts only on this evidence, which no guess produces.
        """
        unescaped = data
        for escape in _ALPHANUMERIC_ESCAPES:
            unescaped = escape.sub(lambda found: bytes([int(found[1], 16)]), unescaped)
        forms = (data,) if len(unescaped) == len(data) else (data, unescaped)
        return any(anchor in form for form in forms for anchor in self._anchors)

    def scrub(self, data: bytes) -> bytes:
        return self.split(data, final=True)[0] if self.may_hold(data) else data

    def split(self, data: bytes, *, final: bool) -> tuple[bytes, bytes]:
        """The scrubbed start of `data`, and the raw tail that could begin a secret."""
        clean: list[bytes] = []
        copied = at = 0
        while found := self._candidate(data, at, final):
            start, at = found.start(), found.start() + 1
            walks = [(*needle.walk(data, start), needle.replacement) for needle in self._needles]
            if not final and any(open_ended for _, open_ended, _ in walks):
                return b"".join([*clean, data[copied:start]]), data[start:]
            end, _, replacement = max(walks)
            if end:
                clean += [data[copied:start], replacement]
                copied = at = end
        return b"".join([*clean, data[copied:]]), b""

    def _candidate(self, data: bytes, at: int, final: bool) -> re.Match[bytes] | None:
        found = self._lead.search(data, at)
        edge = len(data) - LEAD_CHARS * MAX_SPELLING_BYTES
        if final or (found and found.start() < edge):
            return found
        return self._first.search(data, max(at, edge))


class Scrubber:
    """One stream.

    While data flows, it keeps back the end of the unfinished line whatever that holds. Were it to keep only
    what begins a secret, a child could have its guesses echoed and read the secret off the chunk sizes,
    one character at a time. A secret has no line break, so an SSE event is never kept waiting.
    """

    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        # Kept back, in this order: what is scrubbed already, and what is not.
        self._clean = b""
        self._raw = b""
        # How many bytes `pause` might give.
        self.backlog = 0

    def feed(self, data: bytes) -> bytes:
        clean, raw = self._clean, self._raw + data
        if self._patterns.may_hold(raw):
            scrubbed, raw = self._patterns.split(raw, final=False)
            clean += scrubbed
        # No whole secret is left in `raw`, and one that has only begun lies beyond the cut.
        kept = clean + raw
        cut = max(len(kept) - self._patterns.window, kept.rfind(b"\n") + 1, kept.rfind(b"\r") + 1)
        self._clean, self._raw = clean[cut:], raw[max(0, cut - len(clean)) :]
        self.backlog = len(kept) - cut
        return kept[:cut]

    def pause(self) -> bytes:
        """The sender is slow: give up all but a tail that could begin a secret."""
        scrubbed, self._raw = self._patterns.split(self._raw, final=False)
        clean, self._clean, self.backlog = self._clean, b"", 0
        return clean + scrubbed

    def finish(self, data: bytes = b"") -> bytes:
        clean, raw = self._clean, self._raw + data
        self._clean, self._raw, self.backlog = b"", b"", 0
        return clean + self._patterns.scrub(raw)


@lru_cache(maxsize=512)
def _spellings(char: str) -> tuple[bytes, ...]:
    units = char.encode("utf-16-be").hex(" ", 2).split()
    octets = char.encode().hex(" ").split()
    in_json = {"".join(f"\\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)}
    in_json |= {json.dumps(char)[1:-1], char.replace("/", "\\/")}
    in_url = {"".join(f"%{case(octet)}" for octet in octets) for case in (str.lower, str.upper)}
    ways = {char, quote_plus(char), *in_json, *in_url}
    if not char.isalnum() or not char.isascii():
        # JSON inside a JSON string, a URL inside a URL, and an error page.
        twice = {json.dumps(way)[1:-1] for way in in_json}
        ways |= twice | {way.replace("/", "\\/") for way in twice}
        ways |= {way.replace("%", "%25") for way in in_url}
        ways |= {html.escape(char), f"&#{ord(char)};", f"&#x{ord(char):x};", f"&#x{ord(char):X};"}
    return tuple(sorted(way.encode() for way in ways))


def _in_base64(data: bytes) -> Iterator[bytes]:
    """The characters that `data` alone decides, at each of the three offsets where it can start."""
    for encode in (b64encode, urlsafe_b64encode):
        for offset in range(3):
            yield encode(bytes(offset) + data)[-(-offset * 4 // 3) : (offset + len(data)) * 4 // 3]


def _leads(needle: _Needle) -> Iterator[bytes]:
    # Each alternative starts with a literal, which lets `re` skip ahead by a character set.
    first, *following = needle.spellings[:LEAD_CHARS]
    rest = b"".join(b"(?:%b)" % b"|".join(map(re.escape, ways)) for ways in following)
    return (re.escape(way) + rest for way in first)


def _any_of(alternatives: Iterable[bytes]) -> re.Pattern[bytes]:
    return re.compile(b"|".join(alternatives) or b"(?!)")
