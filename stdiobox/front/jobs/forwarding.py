"""A job's own HTTP conversation with a remote provider, one exchange at a time."""

from contextlib import AsyncExitStack
from functools import partial

import trio

from stdiobox.egress import placeholders, relay
from stdiobox.egress.addresses import UrlRefused, parse_url
from stdiobox.egress.fetch import auth_header
from stdiobox.egress.policy import Blocked, address, refused
from stdiobox.egress.replies import Reply, vendor_failed
from stdiobox.egress.shield import Shield
from stdiobox.front.jobs import passage
from stdiobox.front.jobs.job import Job
from stdiobox.front.jobs.passage import Outgoing
from stdiobox.front.jobs.services import Service
from stdiobox.provider.account import Account
from stdiobox.provider.catalog import Tool
from stdiobox.provider.descriptor import RemoteServer
from stdiobox.refusals import Refusal
from stdiobox.settings import Settings
from stdiobox.wire import eras, jsonrpc, sse
from stdiobox.wire.eras import Request
from stdiobox.wire.http import JSON, Exchange, PeerGone


class Forwarder:
    """One attachment's way to one remote provider. It speaks in the vendor's own names for tools."""

    def __init__(self, job: Job, service: Service, shield: Shield, settings: Settings) -> None:
        assert isinstance(service.calls.provider.server, RemoteServer)
        self.job = job
        self.placeholder = placeholders.mint()
        self._server = service.calls.provider.server
        self._calls = service.calls
        self._shield = shield
        self._settings = settings
        self._published = {tool.child_name: name for name, tool in service.calls.catalog.tools.items()}
        self._relay: tuple[str, relay.Relay] | None = None
        self._closing = AsyncExitStack()

    async def handle(self, exchange: Exchange) -> None:
        """Raises Blocked, Refusal or RpcError for the caller to word."""
        outgoing = Outgoing(b"", None)
        if exchange.method == "POST":
            body = await exchange.body(self._settings.max_message_bytes)
            outgoing = passage.read_outgoing(body, exchange.headers)
        if outgoing.request and outgoing.request.method == "tools/call":
            with self.job.calling():
                await self._call(exchange, outgoing, outgoing.request)
            return
        route = await self._calls.directory.route(self.job.caller, await self._calls.admission.revision())
        with exchange.cancel_on_hangup():
            await self._forward(exchange, outgoing, route.account)

    async def aclose(self) -> None:
        await self._closing.aclose()

    async def _call(self, exchange: Exchange, outgoing: Outgoing, request: Request) -> None:
        """The call path decides and audits. Its own refusals are results, as on the socket."""
        name, arguments = eras.read_tool_call(request)
        # A name that the vendor does not have must not pass for the published name of another tool.
        tool = self._published.get(name) or (
            f"{name} (at the vendor)" if name in self._calls.catalog.tools else name
        )
        attempt = _Attempt()
        with exchange.cancel_on_hangup():
            perform = partial(self._perform, exchange, outgoing, attempt)
            result = await self._calls.run(self.job.call(request, tool, arguments, None), perform)
        if attempt.blocked:
            raise attempt.blocked
        if not attempt.relayed:
            reply = jsonrpc.response(request.id, eras.tool_result(request.era, result))
            await (
                exchange.end(sse.encode(reply)) if exchange.streaming else exchange.reply(200, reply, JSON)
            )

    async def _perform(
        self, exchange: Exchange, outgoing: Outgoing, attempt: "_Attempt", account: Account, _: Tool
    ) -> bytes:
        seconds = self._settings.call_timeout_seconds
        try:
            with trio.fail_after(seconds):
                answer = await self._forward(exchange, outgoing, account)
        except trio.TooSlowError:
            message = f"The vendor did not answer within {seconds} seconds."
            raise Refusal("upstream_timeout", message, "The call may have run.") from None
        except Blocked as blocked:
            attempt.blocked = blocked
            raise Refusal("upstream_error", blocked.reason, reason=blocked.code) from None
        except PeerGone:
            attempt.blocked = PeerGone()
            raise Refusal("upstream_error", "The job hung up.", reason="job_hung_up") from None
        attempt.relayed = True
        if answer is None or not answer.result or jsonrpc.members(answer.result) is None:
            raise Refusal("upstream_error", "The vendor gave no result.")
        return bytes(answer.result)

    async def _forward(
        self, exchange: Exchange, outgoing: Outgoing, account: Account
    ) -> jsonrpc.Message | None:
        """Pass the reply on, and return the answer to the job's request if it had one."""
        try:
            url = parse_url(address(self._server.url, account.values()))
        except UrlRefused as refusal:
            raise refused(str(refusal)) from None
        way = await self._relay_for(account)
        name, value = auth_header(self._server.auth, way.policy.values)
        headers = [*passage.to_vendor(exchange.headers), (name.encode(), value.encode())]
        if outgoing.body:
            headers.append((b"content-type", b"application/json"))
        request = relay.Request(
            exchange.method.encode(), url.origin, url.target.encode(), headers, outgoing.body
        )
        try:
            async with way.forward(request) as reply:
                return await self._pass_reply(exchange, reply, outgoing.request, account)
        except Blocked as blocked:
            self._shield.report(account, url.origin.endpoint, blocked)
            raise

    async def _pass_reply(
        self, exchange: Exchange, reply: Reply, request: Request | None, account: Account
    ) -> jsonrpc.Message | None:
        if reply.status < 200 or 300 <= reply.status < 400:
            raise vendor_failed(f"the vendor answered {reply.status}; give the provider the final URL")
        # A resumed stream may carry the answer to an earlier tools/list.
        may_list = request is None or request.method == "tools/list"
        shown = partial(passage.only_tools, names=self._usable(account)) if may_list else bytes
        limit, headers = self._settings.max_message_bytes, passage.to_job(reply.headers)
        if not reply.is_event_stream:
            body = await reply.read_all(limit)
            await exchange.reply(reply.status, shown(body), headers)
            return passage.answer_in(body, request)
        await exchange.begin(reply.status, [*headers, ("X-Accel-Buffering", "no")])
        parser = sse.EventParser(limit)
        while chunk := await reply.read():
            try:
                events = parser.feed(chunk)
            except sse.EventTooLarge as fault:
                raise vendor_failed(str(fault)) from None
            for event in events:
                data = passage.event_bytes(event, shown(event.data))
                if answer := passage.answer_in(event.data, request):
                    await exchange.end(data)
                    return answer
                await exchange.send(data)
        await exchange.end()
        return None

    def _usable(self, account: Account) -> set[str]:
        return {
            own
            for own, published in self._published.items()
            if self.job.order.gives(published) and account.variant.allows(own)
        }

    async def _relay_for(self, account: Account) -> relay.Relay:
        """Connections to the vendor are kept until the job's account changes."""
        if self._relay is not None and self._relay[0] == account.edition:
            return self._relay[1]
        stale = self._closing.pop_all()
        swap = {self._server.auth.field: self.placeholder}
        way = await self._closing.enter_async_context(self._shield.relay(self._calls.provider, account, swap))
        self._relay = account.edition, way
        await stale.aclose()
        return way


class _Attempt:
    """What became of a call's exchange, which the call path's result does not tell."""

    relayed = False
    blocked: Blocked | PeerGone | None = None
