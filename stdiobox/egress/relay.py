"""Forward and scrub: judge one request, put the secret in, send it, and take the secret out of the reply."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial

import h11
import trio

from stdiobox.egress.addresses import Origin, UrlRefused
from stdiobox.egress.channel import FAULTS, Channel, Headers, explain, values_of, words_of
from stdiobox.egress.outbound import Outbound, Unreachable
from stdiobox.egress.policy import Blocked, Cleared, Destination, Policy, refused
from stdiobox.egress.replies import Reply, vendor_failed, without_hop_headers
from stdiobox.egress.scrubber import Patterns

MAX_REQUEST_BYTES = 32 * 1024 * 1024
MAX_KEPT_CONNECTIONS = 16
# Firewalls forget an idle connection without telling either end.
KEPT_SECONDS = 50
BASIC_LOGINS_REMEMBERED = 8
# A compressed reply is held whole, and a child must not be able to fill the box's memory with them.
MAX_SETTLED_REPLIES = 2

_BODY_METHODS = (b"POST", b"PUT", b"PATCH")
# An extension could compress WebSocket frames past the scrubber.
_REPLACED = (b"host", b"content-length", b"expect", b"accept-encoding", b"sec-websocket-extensions")


@dataclass(frozen=True)
class Request:
    """The framing in `headers` counts only for the length of a streamed body."""

    method: bytes
    origin: Origin
    target: bytes
    headers: Headers
    body: bytes | AsyncIterator[bytes] = b""

    @property
    def length(self) -> int | None:
        if isinstance(self.body, bytes):
            return len(self.body)
        declared = values_of(self.headers, b"content-length")
        return int(declared[0]) if declared and not values_of(self.headers, b"transfer-encoding") else None


@dataclass(frozen=True)
class _Kept:
    origin: Origin
    channel: Channel
    until: float


class Relay:
    """One account's way out. It keeps connections to the vendor until it is closed."""

    def __init__(self, policy: Policy, outbound: Outbound, reply_seconds: float) -> None:
        self.policy = policy
        self._outbound = outbound
        self._reply_seconds = reply_seconds
        self._kept: list[_Kept] = []
        self._closed = False
        self._settling = trio.Semaphore(MAX_SETTLED_REPLIES)
        pairs = [(secret, placeholder) for placeholder, secret in policy.secret_of.items()]
        self._patterns = lru_cache(BASIC_LOGINS_REMEMBERED)(partial(Patterns, pairs))

    def admit(self, destination: Destination) -> None:
        """Apply the address rules that need no look-up."""
        with _as_blocked():
            self._outbound.check_origin(destination.origin, destination.allowed_hosts)

    async def tunnel(self, destination: Destination) -> trio.abc.Stream:
        with _as_blocked():
            return await self._outbound.connect(destination.origin, tunnel=True)

    @asynccontextmanager
    async def forward(self, request: Request) -> AsyncIterator[Reply]:
        """Raises Blocked. No redirect is followed. Leaving before the body's end hangs up on the vendor."""
        headers = [each for each in without_hop_headers(request.headers, *_REPLACED) if not _slices(*each)]
        cleared = self.policy.clear(request.origin, request.method, request.target, headers)
        self.admit(cleared.destination)
        _check_size(request.length or 0)
        channel, head = await self._ask(request, _head(request, cleared))
        try:
            reply = Reply(channel, head, request.method, self._patterns(cleared.encoded))
            if reply.must_settle:
                async with self._settling:
                    await reply.settle()
                    yield reply
            else:
                yield reply
        finally:
            # A vendor that left our body unread would take it for a request, and the secret in our next
            # head for that request's body.
            body_was_read = request.length == 0 or (
                request.method in _BODY_METHODS and head.status_code < 300
            )
            await self._release(request.origin, channel, reusable=body_was_read)

    async def aclose(self) -> None:
        self._closed = True
        while self._kept:
            await self._kept.pop().channel.aclose()

    async def _ask(
        self, request: Request, head: h11.Request
    ) -> tuple[Channel, h11.Response | h11.InformationalResponse]:
        if kept := await self._take_kept(request.origin):
            try:
                return kept, await self._exchange(kept, request, head)
            except Blocked as blocked:
                # The vendor may have closed it just then. Only a plain read is safe to send twice.
                dropped = isinstance(blocked.__cause__, FAULTS)
                if not dropped or request.method not in (b"GET", b"HEAD") or request.length != 0:
                    raise
        with _as_blocked():
            channel = Channel(await self._outbound.connect(request.origin), h11.CLIENT)
        return channel, await self._exchange(channel, request, head)

    async def _exchange(
        self, channel: Channel, request: Request, head: h11.Request
    ) -> h11.Response | h11.InformationalResponse:
        vendor = request.origin.authority
        try:
            with trio.move_on_after(self._reply_seconds):
                await _send(channel, head, request.body)
                return await channel.response()
            raise vendor_failed(f"{vendor} did not answer in {self._reply_seconds:g} s")
        except BaseException as fault:
            await channel.aclose()
            if isinstance(fault, FAULTS):
                raise vendor_failed(f"{vendor} gave no usable answer: {explain(fault)}") from fault
            raise

    async def _take_kept(self, origin: Origin) -> Channel | None:
        while kept := next((each for each in reversed(self._kept) if each.origin == origin), None):
            self._kept.remove(kept)
            if trio.current_time() < kept.until and not kept.channel.has_unread_input():
                return kept.channel
            await kept.channel.aclose()
        return None

    async def _release(self, origin: Origin, channel: Channel, *, reusable: bool) -> None:
        if self._closed or not reusable or not channel.recycle():
            await channel.aclose()
            return
        self._kept.append(_Kept(origin, channel, trio.current_time() + KEPT_SECONDS))
        if len(self._kept) > MAX_KEPT_CONNECTIONS:
            await self._kept.pop(0).channel.aclose()


@contextmanager
def _as_blocked() -> Iterator[None]:
    try:
        yield
    except UrlRefused as refusal:
        raise refused(str(refusal)) from None
    except Unreachable as fault:
        raise vendor_failed(str(fault)) from None


def _slices(name: bytes, value: bytes) -> bool:
    """Byte ranges would fetch an echoed secret in pieces that no scrubber knows. HTTP lets us ignore them."""
    return name.lower() in (b"range", b"request-range") and value.lower().startswith(b"bytes")


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise Blocked(413, "request_too_large", f"the request's body is over {MAX_REQUEST_BYTES >> 20} MiB")


def _head(request: Request, cleared: Cleared) -> h11.Request:
    headers = [(b"Host", request.origin.authority.encode()), *cleared.headers]
    headers.append((b"Accept-Encoding", b"identity"))
    if request.length is None:
        headers.append((b"Transfer-Encoding", b"chunked"))
    elif request.length or request.method in _BODY_METHODS:
        headers.append((b"Content-Length", b"%d" % request.length))
    if b"websocket" in words_of(request.headers, b"upgrade"):
        headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    try:
        return h11.Request(method=request.method, target=request.target, headers=headers)
    except h11.LocalProtocolError:
        raise vendor_failed("the account's secret cannot be sent in a header; enter it again") from None


async def _send(channel: Channel, head: h11.Request, body: bytes | AsyncIterator[bytes]) -> None:
    if isinstance(body, bytes):
        await channel.send(head, h11.Data(body), h11.EndOfMessage())
        return
    await channel.send(head)
    size = 0
    async for piece in body:
        size += len(piece)
        _check_size(size)
        await channel.send(h11.Data(piece))
    await channel.send(h11.EndOfMessage())
