"""Reading a child's line, and mending the kinds of almost-JSON that real servers write."""

import re

from stdiobox.wire import jsonrpc

# The closing quote is optional so that an unterminated string is scanned once, not from each quote in it.
_STRING_OR_NON_NUMBER = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|NaN|-?Infinity', re.DOTALL)
_HEX = rb"[0-9a-fA-F]"
_ESCAPE = re.compile(
    rb"\\u[dD][89abAB]%b{2}\\u[dD][c-fC-F]%b{2}|(?P<half>\\u[dD][89a-fA-F]%b{2})|\\." % (_HEX, _HEX, _HEX)
)


def read(line: bytes) -> tuple[jsonrpc.Message, bool]:
    """The message, and whether a NaN or an Infinity in it became null. Raises RpcError for noise."""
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
    nulled = False

    def mend(token: re.Match[bytes]) -> bytes:
        nonlocal nulled
        if token[0].startswith(b'"'):
            return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape["half"] else escape[0], token[0])
        nulled = True
        return b"null"

    return jsonrpc.decode(_STRING_OR_NON_NUMBER.sub(mend, line)), nulled
