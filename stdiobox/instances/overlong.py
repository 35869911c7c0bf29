"""Whose answer a line is, when only its two ends were kept. Some servers write the id first, some last."""

import re
from codecs import BOM_UTF8

# A child that goes on for this much more without a line end is taken to be broken.
MAX_SKIPPED_BYTES = 256 * 1024 * 1024

_VERSION = rb'"jsonrpc"\s*+:\s*+"2\.0"\s*+'
_ID = rb'"id"\s*+:\s*+"?(?P<id>\d{1,20})"?\s*+'
_HEAD = re.compile(
    rb'\s*+\{\s*+(?:(?:%b|%b),\s*+)*"(?P<member>result|error|method|params)"' % (_VERSION, _ID)
)
# Before the last brace of a line, a member can only be the message's own.
_TAIL = re.compile(rb",\s*+%b(?:,\s*+%b)?\}\s*+\Z" % (_ID, _VERSION))


def is_message(head: bytes) -> bool:
    return _HEAD.match(head.removeprefix(BOM_UTF8)) is not None


def is_answer(head: bytes) -> bool:
    return (found := _HEAD.match(head)) is not None and found["member"] in (b"result", b"error")


def id_of(head: bytes, tail: bytes) -> bytes | None:
    return next(
        (found["id"] for found in (_HEAD.match(head), _TAIL.search(tail)) if found and found["id"]), None
    )
