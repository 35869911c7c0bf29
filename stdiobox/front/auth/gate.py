"""What a request must show before its body is read: Host, bearer and Origin."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass

from stdiobox.secret import Secret
from stdiobox.settings import Settings
from stdiobox.wire.http import JSON

_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[^\s:/@,\[\]]+)(:[0-9]{1,5})?")


@dataclass(frozen=True)
class Denial:
    status: int
    code: str
    headers: tuple[tuple[str, str], ...] = JSON

    @property
    def body(self) -> bytes:
        return b'{"error":"%b"}' % self.code.encode()


MISDIRECTED = Denial(421, "misdirected_request")
UNAUTHORIZED = Denial(401, "unauthorized", (*JSON, ("WWW-Authenticate", "Bearer")))
FOREIGN_ORIGIN = Denial(403, "forbidden_origin")


class Bearer:
    def __init__(self, token: Secret) -> None:
        # HTTP drops the white space around a value, so a token set with a line end could never match.
        self._digest = hashlib.sha256(token.reveal().encode().strip()).digest()

    def accepts(self, authorization: str) -> bool:
        # Digests are compared, so that not even the token's length shows in the time taken.
        scheme, _, token = authorization.partition(" ")
        digest = hashlib.sha256(token.encode("latin-1").strip()).digest()
        return hmac.compare_digest(digest, self._digest) and scheme.lower() == "bearer"


class Gate:
    def __init__(self, settings: Settings) -> None:
        audience = settings.identity_audience.lower()
        listed = (host_name(name) or name for name in settings.allowed_hosts)
        self._hosts = {audience, f"{audience}-mcp", "localhost", "127.0.0.1", *listed}
        self._bearer = Bearer(settings.bearer_token)

    def denial(self, headers: Mapping[str, str]) -> Denial | None:
        if host_name(headers.get("host", "")) not in self._hosts:
            return MISDIRECTED
        if not self._bearer.accepts(headers.get("authorization", "")):
            return UNAUTHORIZED
        if "origin" in headers and host_name(headers["origin"].partition("://")[2]) not in self._hosts:
            return FOREIGN_ORIGIN
        return None


def host_name(authority: str) -> str | None:
    """The name without its port, in lower case."""
    found = _AUTHORITY.fullmatch(authority.lower())
    return found[1] if found else None
