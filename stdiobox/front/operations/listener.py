"""The operations listener: `/metrics` and the WebSocket `/events`, on Hypercorn, behind its own token."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from stdiobox.calls import CallPath
from stdiobox.counters import Counters
from stdiobox.front.auth.gate import UNAUTHORIZED, Bearer
from stdiobox.front.creds_tools import definitions as creds_tools
from stdiobox.front.operations.connections import OpsConnection, serve
from stdiobox.front.operations.events import Events, Watcher
from stdiobox.front.operations.metrics import ByProvider, Health, Metrics
from stdiobox.settings import Settings
from stdiobox.tasks import background
from stdiobox.wire.http import JSON, Headers

PROMETHEUS_TEXT = (("Content-Type", "text/plain; version=0.0.4; charset=utf-8"),)

Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]


class Operations:
    """With a connection for its first argument, an ASGI application."""

    def __init__(self, bearer: Bearer, metrics: Metrics | ByProvider, events: Events) -> None:
        self._bearer = bearer
        self._metrics = metrics
        self._events = events

    async def __call__(self, connection: OpsConnection, scope: Any, receive: Receive, send: Send) -> None:
        reply = partial(_reply, send, "http" if scope["type"] == "http" else "websocket.http")
        if not self._bearer.accepts(dict(scope["headers"]).get(b"authorization", b"").decode("latin-1")):
            await reply(UNAUTHORIZED.status, UNAUTHORIZED.body, UNAUTHORIZED.headers)
            return
        connection.vouch()
        if (scope.get("method"), scope["path"]) == ("GET", "/metrics"):
            await self._metrics.refresh()
            await reply(200, self._metrics.render(), PROMETHEUS_TEXT)
        elif (scope["type"], scope["path"]) != ("websocket", "/events"):
            await reply(404, b'{"error":"not_found"}', JSON)
        elif self._events.full:
            await reply(503, b'{"error":"too_many_watchers"}', JSON)
        else:
            with self._events.watch() as watcher, connection.kept_open():
                await send({"type": "websocket.accept"})
                async with background(partial(_relay, watcher, send)):
                    while (await receive())["type"] != "websocket.disconnect":
                        pass


@asynccontextmanager
async def open_operations(
    listener: socket.socket, settings: Settings, paths: Sequence[CallPath], health: Health, counters: Counters
) -> AsyncIterator[None]:
    each = {
        calls.provider.name: Metrics(calls, creds_tools.ALL_NAMES, settings.replay_max_entries)
        for calls in paths
    }
    metrics = ByProvider(each, health, counters) if settings.providers else each[paths[0].provider.name]
    events = Events(paths[0].sub_hash)
    paths[0].audit_writer.observers += (metrics.observe, events.observe)
    async with background(partial(serve, listener, Operations(Bearer(settings.ops_token), metrics, events))):
        yield


async def _relay(watcher: Watcher, send: Send) -> None:
    while True:
        await send({"type": "websocket.send", "text": await watcher.next_message()})


async def _reply(send: Send, kind: str, status: int, body: bytes, headers: Headers) -> None:
    encoded = [(name.lower().encode(), value.encode()) for name, value in headers]
    await send({"type": f"{kind}.response.start", "status": status, "headers": encoded})
    await send({"type": f"{kind}.response.body", "body": body})
