"""Mending the kinds of almost-JSON that real programs write. The scans run in C: a line may be huge."""

import re
from codecs import BOM_UTF8

from stdiobox.wire import jsonrpc

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_PAIR = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_NON_NUMBER = re.compile(rb"NaN|-?Infinity")


def from_caller(data: bytes) -> bytes:
    """What a caller sent, ready for `jsonrpc.decode`. Raises RpcError."""
    jsonrpc.check_text(data)
    return _without_half_pairs(data.removeprefix(BOM_UTF8))


def read(line: bytes) -> tuple[jsonrpc.Message, bool]:
    """A child's message, and whether a NaN or an Infinity in it became null. Raises RpcError for noise."""
    if not line.isascii():
        try:
            line.decode()
        except UnicodeDecodeError:
            line = line.decode(errors="replace").encode()
    try:
        return jsonrpc.decode(line), False
    except jsonrpc.RpcError as error:
        if error.code != jsonrpc.PARSE_ERROR or not line.lstrip().startswith(b"{"):
            raise
    line = _without_half_pairs(line)
    finite = _without_non_numbers(line)
    return jsonrpc.decode(finite), finite != line


def _without_half_pairs(text: bytes) -> bytes:
    if b"\\u" not in text:
        return text
    # UTF-8 has no 0xFF, so it can stand in for an escaped backslash, which begins no escape.
    return _HALF_PAIR.sub(rb"\\ufffd", text.replace(b"\\\\", b"\xff")).replace(b"\xff", b"\\\\")


def _without_non_numbers(text: bytes) -> bytes:
    blanked = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    mended, copied, counted, quotes = bytearray(), 0, 0, 0
    for found in _NON_NUMBER.finditer(blanked):
        quotes, counted = quotes + blanked.count(b'"', counted, found.start()), found.start()
        # With escaped quotes blanked, an odd number of them means inside a string.
        if quotes % 2 == 0:
            mended += text[copied : found.start()] + b"null"
            copied = found.end()
    return bytes(mended + text[copied:])
