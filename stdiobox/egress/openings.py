"""Telling from a connection's first bytes that the child speaks something other than HTTP/1.1. No I/O."""

import re

from stdiobox.egress.addresses import Blocked

TLS_HANDSHAKE = b"\x16"

_CURE = "such a server runs unshielded, so remove egress from its box.yaml"
NOT_HTTP = f"the server speaks something other than HTTP, as a database driver does; {_CURE}"
SILENT = f"the server connected and waited for the other side to speak, as some database drivers do; {_CURE}"
HTTP_2 = f"the server's client speaks only HTTP/2, as gRPC does, and the shield reads HTTP/1.1; {_CURE}"

_METHOD_SO_FAR = re.compile(rb"[A-Za-z][A-Za-z_-]{0,31}(?: |\Z)|[\r\n]")
# The ALPN extension of a ClientHello, when it offers nothing but HTTP/2.
_OFFERS_ONLY_H2 = re.compile(rb"\x00\x10(?:\x00\x05\x00\x03|\x00\x0e\x00\x0c\x08grpc-exp)\x02h2")


def not_http(reason: str = NOT_HTTP) -> Blocked:
    return Blocked(400, "not_http", reason)


def foreign(opening: bytes) -> Blocked | None:
    """None for TLS that allows HTTP/1.1, and for what is or may yet become a request line."""
    if opening.startswith(TLS_HANDSHAKE + b"\x03") or opening == TLS_HANDSHAKE:
        return not_http(HTTP_2) if _OFFERS_ONLY_H2.search(opening) else None
    if opening.startswith(b"PRI * HTTP/2"):
        return not_http(HTTP_2)
    line, ended, _ = opening.partition(b"\n")
    if opening and (not _METHOD_SO_FAR.match(opening) or (ended and line.strip() and b"HTTP/" not in line)):
        return not_http()
    return None
