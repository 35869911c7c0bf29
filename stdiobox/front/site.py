"""The box's paths: `/mcp`, `/mcp/<name>`, `/creds/`, and the two probes."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stdiobox.calls import Call, Outcome, for_callers
from stdiobox.counters import Counters
from stdiobox.front.auth.admission import Admission
from stdiobox.front.creds_tools import listed
from stdiobox.front.form import handler
from stdiobox.front.form.handler import Form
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
class Offer:
    """One provider as it is served over HTTP."""

    catalog: Catalog
    run: Run
    counters: Counters


@dataclass(frozen=True)
class Site:
    """`routes` goes by whole paths."""

    routes: Mapping[str, Handler]
    form: Handler
    health: Callable[[], Mapping[str, Any]]
    ready: Callable[[], Awaitable[bool]]

    async def handle(self, exchange: Exchange) -> None:
        path = exchange.path
        if route := self.routes.get(path.removesuffix("/")):
            await route(exchange)
        elif path.startswith(handler.PREFIX):
            await self.form(exchange)
        elif health := self._health_at(path):
            await _probe(exchange, 503 if health["status"] == "unavailable" else 200, health)
        elif path == "/readyz":
            ready = await self.ready()
            await _probe(exchange, 200 if ready else 503, {"status": "ready" if ready else "not_ready"})
        else:
            await exchange.reply(404, b'{"error":"not_found"}', JSON)

    def _health_at(self, path: str) -> Mapping[str, Any] | None:
        if path == "/healthz":
            return self.health()
        if path.startswith("/healthz/"):
            each: Mapping[str, Mapping[str, Any]] = self.health().get("providers", {})
            return each.get(path.removeprefix("/healthz/"))
        return None


def mcp_routes(
    settings: Settings, admission: Admission, offers: Mapping[str, Offer], broken: Iterable[str] = ()
) -> dict[str, Handler]:
    routes: dict[str, Handler] = {f"/mcp/{name}": _not_loaded for name in broken}
    for name, offer in offers.items():
        path = f"/mcp/{name}" if settings.providers else "/mcp"
        authenticator = admission.authenticator(settings.of(name), path)
        routes[path] = McpEndpoint(
            authenticator, offering(offer, settings.of(name)), settings.max_message_bytes
        ).handle
    return routes


def pages(forms: Sequence[Form]) -> Handler:
    """All providers' links have one address. The first one's form says that a link is nobody's."""

    async def handle(exchange: Exchange) -> None:
        for form in forms[1:]:
            with suppress(Refusal):
                if await form.owns(exchange):
                    return await form.handle(exchange)
        return await forms[0].handle(exchange)

    return handle


def without_store(
    settings: Settings, admission: Admission, catalogs: Mapping[str, Catalog], reason: Refusal
) -> Site:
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

    offers = {name: Offer(catalog, refuse, Counters()) for name, catalog in catalogs.items()}
    each = {"providers": dict.fromkeys(catalogs, health)} if settings.providers else {}
    return Site(mcp_routes(settings, admission, offers), handler.without_store, lambda: health | each, never)


def offering(offer: Offer, settings: Settings) -> Offering:
    """Over HTTP the `creds_*` tools stand beside the provider's. Jobs never get them."""
    tools = [*(tool.definition for tool in offer.catalog.tools.values()), *listed(settings.self_service)]
    return Offering(tools, offer.run, offer.counters, offer.catalog.extras)


async def _not_loaded(exchange: Exchange) -> None:
    body = {
        "error": "provider_invalid",
        "message": "This provider could not be loaded. The box's log says why.",
    }
    await exchange.reply(503, encode(body), JSON)


async def _probe(exchange: Exchange, status: int, details: Mapping[str, object]) -> None:
    if exchange.method not in ("GET", "HEAD"):
        await exchange.reply(405, b'{"error":"method_not_allowed"}', (*JSON, ("Allow", "GET, HEAD")))
        return
    # keystonectl's nginx marks a request from the public domain only by a Host without a port.
    public = "x-forwarded-host" in exchange.headers or exchange.headers.get("host") == "127.0.0.1"
    await exchange.reply(status, b"{}" if public else encode(details), (*JSON, ("Cache-Control", "no-store")))
