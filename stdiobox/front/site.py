"""The box's paths: `/mcp`, `/creds/`, and the two probes."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from stdiobox.front import form
from stdiobox.refusals import Refusal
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
        elif path.startswith(form.PREFIX):
            await self.form(exchange)
        elif path == "/healthz":
            await _probe(exchange, 200, self.health())
        elif path == "/readyz":
            ready = await self.ready()
            await _probe(exchange, 200 if ready else 503, {"status": "ready" if ready else "not_ready"})
        else:
            await exchange.reply(404, b'{"error":"not_found"}', JSON)


async def without_store(reason: Refusal, exchange: Exchange) -> None:
    """Every path of a box whose store cannot be opened. Waiting for a database is not ill health."""
    if exchange.path.startswith(form.PREFIX):
        await form.without_store(exchange)
        return
    if exchange.path != "/healthz":
        await exchange.reply(503, encode({"error": reason.code}), (*JSON, ("Retry-After", "2")))
        return
    newer = reason.code == "store_schema_newer"
    health = {
        "status": "unavailable" if newer else "degraded",
        "store": reason.code.removeprefix("store_"),
        "isolation": "unknown",
        "install": "unknown",
    }
    await _probe(exchange, 503 if newer else 200, health)


async def _probe(exchange: Exchange, status: int, details: Mapping[str, object]) -> None:
    if exchange.method not in ("GET", "HEAD"):
        await exchange.reply(405, b'{"error":"method_not_allowed"}', (*JSON, ("Allow", "GET, HEAD")))
        return
    # keystonectl's nginx marks a request from the public domain only by a Host without a port.
    public = "x-forwarded-host" in exchange.headers or exchange.headers.get("host") == "127.0.0.1"
    await exchange.reply(status, b"{}" if public else encode(details), (*JSON, ("Cache-Control", "no-store")))
