"""One HTTP request under the address policy, as a credential check makes it."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

import h11
import trio

from stdiobox import __version__
from stdiobox.egress.addresses import Url, UrlRefused
from stdiobox.egress.bodies import Undecodable, inflater_for
from stdiobox.egress.channel import FAULTS, Channel, explain
from stdiobox.egress.outbound import Outbound, Unreachable
from stdiobox.provider.descriptor import Auth, BasicAuth

__all__ = ["Reply", "Unreachable", "UrlRefused", "auth_header", "fetch"]

MAX_REPLY_BYTES = 1024 * 1024

_DEFAULT_HEADERS = {
    "User-Agent": f"stdio-box/{__version__}",
    "Accept": "application/json, */*;q=0.8",
    "Accept-Encoding": "identity",
}
_OURS = ("host", "connection", "content-length", "transfer-encoding")


@dataclass(frozen=True)
class Reply:
    status: int
    # The first MAX_REPLY_BYTES of it.
    body: bytes


def auth_header(auth: Auth, values: Mapping[str, str]) -> tuple[str, str]:
    secret = values[auth.field]
    if isinstance(auth, BasicAuth):
        return "Authorization", "Basic " + b64encode(f"{values[auth.user_field]}:{secret}".encode()).decode()
    return auth.header, f"{auth.scheme} {secret}" if auth.scheme else secret


async def fetch(
    outbound: Outbound,
    method: str,
    url: str,
    headers: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    *,
    allowed_hosts: Sequence[str] = (),
    timeout_seconds: float,
) -> Reply:
    """Raises UrlRefused or Unreachable. A redirect is a reply like any other.

    The status is the verdict and the body only names the account, so a body that fails is just empty.
    """
    parsed = outbound.check_url(url, allowed_hosts)
    request = _request(method, parsed, dict(headers))
    vendor = parsed.origin.authority
    response = None
    with trio.move_on_after(timeout_seconds):
        try:
            async with aclosing(Channel(await outbound.connect(parsed.origin), h11.CLIENT)) as channel:
                await channel.send(request, h11.EndOfMessage())
                response = await channel.response()
                return Reply(response.status_code, await _body(channel, response))
        except FAULTS as fault:
            raise Unreachable(f"{vendor} gave no usable answer: {explain(fault)}") from None
    if response is None:
        raise Unreachable(f"{vendor} did not answer in {timeout_seconds:g} s")
    return Reply(response.status_code, b"")


def _request(method: str, url: Url, given: dict[str, str]) -> h11.Request:
    named = {name.lower() for name in given}
    headers = {"Host": url.origin.authority, "Connection": "close"}
    headers |= {name: value for name, value in _DEFAULT_HEADERS.items() if name.lower() not in named}
    headers |= {name: value for name, value in given.items() if name.lower() not in _OURS}
    if method == "POST":
        headers["Content-Length"] = "0"
    try:
        encoded = [(name.encode(), value.encode().strip(b" \t")) for name, value in headers.items()]
        return h11.Request(method=method, target=url.target, headers=encoded)
    except (h11.LocalProtocolError, UnicodeError):
        raise UrlRefused("a value holds a character that cannot be sent in an HTTP header") from None


async def _body(channel: Channel, response: h11.Response | h11.InformationalResponse) -> bytes:
    body = bytearray()
    with suppress(Undecodable, *FAULTS):
        while len(body) < MAX_REPLY_BYTES and isinstance(event := await channel.next_event(), h11.Data):
            body += event.data
        if inflater := inflater_for(list(response.headers)):
            inflater.feed(bytes(body))
            body = bytearray()
            while len(body) < MAX_REPLY_BYTES and (piece := inflater.take()):
                body += piece
        return bytes(body[:MAX_REPLY_BYTES])
    return b""
