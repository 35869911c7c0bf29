"""The HTTP endpoint at which a job's placeholder stands in for a remote provider's secret."""

from dataclasses import dataclass, field

from stdiobox.egress.policy import Blocked
from stdiobox.egress.shield import Shield
from stdiobox.front.jobs.forwarding import Forwarder
from stdiobox.front.jobs.job import Job
from stdiobox.front.jobs.services import Service
from stdiobox.refusals import Refusal
from stdiobox.settings import Settings
from stdiobox.wire import jsonrpc
from stdiobox.wire.http import JSON, Exchange, HttpError, PeerGone
from stdiobox.wire.jsonrpc import RpcError

# The placeholder tells job and provider, so one path serves all.
PATH = "/mcp"
METHODS = ("POST", "GET", "DELETE")
EXCHANGES_PER_JOB = 128


@dataclass
class PlaceholderSite:
    """`url` is the endpoint's address as jobs see it."""

    url: str
    shield: Shield
    settings: Settings
    _forwarders: dict[str, Forwarder] = field(default_factory=dict)

    def grant(self, job: Job, service: Service) -> dict[str, str]:
        forwarder = Forwarder(job, service, self.shield, self.settings)
        self._forwarders[forwarder.placeholder] = forwarder
        return {"proxy_url": self.url, "path": PATH, "placeholder": forwarder.placeholder}

    async def revoke(self, job: Job) -> None:
        """When this returns, the job has no exchange under way and no connection to a vendor."""
        own = [self._forwarders.pop(key) for key, each in list(self._forwarders.items()) if each.job is job]
        await job.end_visits()
        for forwarder in own:
            await forwarder.aclose()

    async def handle(self, exchange: Exchange) -> None:
        try:
            await self._forward(exchange)
        except RpcError as error:
            await exchange.reply(400, jsonrpc.error_response(jsonrpc.NULL, error), JSON)
        except Refusal as refusal:
            status = 503 if refusal.code.startswith("store_") else 403
            await _refuse(exchange, Blocked(status, refusal.code, f"{refusal.message} {refusal.hint}"))
        except Blocked as blocked:
            await _refuse(exchange, blocked)

    async def _forward(self, exchange: Exchange) -> None:
        scheme, _, placeholder = exchange.headers.get("authorization", "").partition(" ")
        forwarder = self._forwarders.get(placeholder.strip()) if scheme.lower() == "bearer" else None
        if forwarder is None or forwarder.job.ended:
            reason = "send `Authorization: Bearer` with the placeholder of a job that is still attached"
            raise Blocked(502, "unknown_placeholder", reason)
        if exchange.path.removesuffix("/") != PATH or exchange.query or exchange.method not in METHODS:
            raise Blocked(
                403, "egress_refused", f"a placeholder is good for {', '.join(METHODS)} of {PATH} only"
            )
        if forwarder.job.visits >= EXCHANGES_PER_JOB:
            raise HttpError(429, f"This job has {EXCHANGES_PER_JOB} requests under way. Wait for one to end.")
        with forwarder.job.visit():
            await forwarder.handle(exchange)
            return
        raise Blocked(
            502, "unknown_placeholder", "the job was detached; a call that was running may have run"
        )


async def _refuse(exchange: Exchange, blocked: Blocked) -> None:
    if exchange.streaming:
        # The status is out. A stream that breaks off cannot be taken for a whole one.
        raise PeerGone
    await exchange.reply(
        blocked.status, jsonrpc.encode({"error": blocked.code, "message": blocked.reason}), JSON
    )
