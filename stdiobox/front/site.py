"""The box's paths: `/mcp`, `/creds/`, and the two probes."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from stdiobox.calls import Call, Outcome, for_callers
from stdiobox.counters import Counters
from stdiobox.front.auth.keystone import Keystone
from stdiobox.front.creds_tools import DEFINITIONS
from stdiobox.front.form import handler
from stdiobox.front.mcp import Offering, Run
from stdiobox.front.mcp_http import McpEndpoint
from stdiobox.provider.catalog import Catalog
from stdiobox.refusals import Refusal
from stdiobox.settings import Settings
from stdiobox.store.sql import Outage
from stdiobox.wire.http import JSON, Exchange
from stdiobox.wire.jsonrpc import encode
from stdiobox.wire.server import Handler


@dataclass(frozen=True)
class Site:
    mcp: Handler
    form: Handler
    health: Callable[[], Mapping[str, object]]
    ready: Callable[[], Awaitable[bool]]

    async def handle(self, exchange: Exchange) -> None:
        path = exchange.path
        if path in ("/mcp", "/mcp/"):
            await self.mcp(exchange)
        elif path.startswith(handler.PREFIX):
            await self.form(exchange)
        elif path == "/healthz":
            health = self.health()
            await _probe(exchange, 503 if health["status"] == "unavailable" else 200, health)
        elif path == "/readyz":
            ready = await self.ready()
            await _probe(exchange, 200 if ready else 503, {"status": "ready" if ready else "not_ready"})
        else:
            await exchange.reply(404, b'{"error":"not_found"}', JSON)


def without_store(settings: Settings, catalog: Catalog, reason: Refusal) -> Site:
    """The paths of a box whose store cannot be opened. Waiting for a database is not ill health."""
    # The cause may name the database's host, so it is for the log alone.
    told = Outage(reason.code, "The box cannot open its store; the call did not run.", "Its log says why.")
    health = {
        "status": "unavailable" if reason.code == "store_schema_newer" else "degraded",
        "store": reason.code.removeprefix("store_"),
        "isolation": "unknown",
        "install": "unknown",
    }

    async def refuse(_call: Call) -> Outcome:
        return for_callers(told)

    async def never() -> bool:
        return False

    endpoint = McpEndpoint(
        Keystone(settings), offering(catalog, refuse, Counters()), settings.max_message_bytes
    )
    return Site(endpoint.handle, handler.without_store, lambda: health, never)


def offering(catalog: Catalog, run: Run, counters: Counters) -> Offering:
    """Over HTTP the `creds_*` tools stand beside the provider's. Jobs never get them."""
    return Offering(
        [*(tool.definition for tool in catalog.tools.values()), *DEFINITIONS], run, counters, catalog.extras
    )


async def _probe(exchange: Exchange, status: int, details: Mapping[str, object]) -> None:
    if exchange.method not in ("GET", "HEAD"):
        await exchange.reply(405, b'{"error":"method_not_allowed"}', (*JSON, ("Allow", "GET, HEAD")))
        return
    # keystonectl's nginx marks a request from the public domain only by a Host without a port.
    public = "x-forwarded-host" in exchange.headers or exchange.headers.get("host") == "127.0.0.1"
    await exchange.reply(status, b"{}" if public else encode(details), (*JSON, ("Cache-Control", "no-store")))
