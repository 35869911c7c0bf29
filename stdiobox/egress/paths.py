"""Whether a request's path lies under a prefix. No I/O.

The path goes to the vendor as the child wrote it, and vendors differ in what they decode and in which
order. So a path is inside only if it is inside under every reading: one that could climb is never inside.
"""

import re
from unicodedata import normalize
from urllib.parse import unquote_to_bytes

MAX_DECODINGS = 4

Prefix = tuple[bytes, ...]

# Two dots as a whole segment, also before a `;parameter` or with the spaces that some servers trim.
# Three dots are a name like any other.
_CLIMB = re.compile(r"[/\\][\x00-\x20]*\.[\x00-\x20]*\.(?:\.*[\x00-\x20][.\x00-\x20]*)?(?:[/\\;?#\x00]|\Z)")
# One step down under every reading, so that a `..` right after it only undoes it.
_PLAIN_SEGMENT = re.compile(rb"[\w~-][\w.~-]*")
# Overlong UTF-8 and %uXXXX: further ways to write a dot or a slash.
_ODD_ENCODING = re.compile(rb"[\xc0\xc1][\x80-\xbf]|\xe0[\x80-\x9f]|\xf0[\x80-\x8f]|%[uU][0-9a-fA-F]{4}")


def prefix_of(target: bytes) -> Prefix:
    """The segments of a rule's path, with `..` resolved. The root has none, and covers everything."""
    segments: list[bytes] = []
    for segment in target.partition(b"?")[0].rstrip(b"/").split(b"/")[1:]:
        if segment == b"..":
            del segments[-1:]
        elif segment != b".":
            segments.append(unquote_to_bytes(segment))
    return tuple(segments)


def is_within(target: bytes, prefix: Prefix) -> bool:
    path = target.partition(b"?")[0]
    if not path.startswith(b"/"):
        return False
    if not prefix:
        return True
    segments = path.split(b"/")[1:]
    leading, below = segments[: len(prefix)], _without_detours(segments[len(prefix) :])
    if tuple(map(unquote_to_bytes, leading)) != prefix:
        return False
    return not _could_climb(b"/".join([b"", *leading, *below]))


def _without_detours(segments: list[bytes]) -> list[bytes]:
    kept: list[bytes] = []
    for segment in segments:
        if segment == b".." and kept and _PLAIN_SEGMENT.fullmatch(kept[-1]):
            kept.pop()
        else:
            kept.append(segment)
    return kept


def _could_climb(path: bytes) -> bool:
    for _ in range(MAX_DECODINGS + 1):
        if _ODD_ENCODING.search(path) or _CLIMB.search(normalize("NFKC", path.decode(errors="replace"))):
            return True
        if (decoded := unquote_to_bytes(path)) == path:
            return False
        path = decoded
    return True
