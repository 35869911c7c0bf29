"""A box behind its port: waiting for the store, serving, and the drain."""

import gc
import os
import socket
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import trio

from stdiobox import __version__, logs
from stdiobox.calls import Call, Outcome
from stdiobox.daemon import spawning
from stdiobox.daemon.core import Daemon, ServedProvider, open_daemon
from stdiobox.front import site
from stdiobox.front.auth import Authenticator
from stdiobox.front.auth.keystone import Keystone
from stdiobox.front.creds_tools import NAMES, BoxFacts, CredsTools
from stdiobox.front.form.handler import Form
from stdiobox.front.mcp_http import McpEndpoint
from stdiobox.processes.children import Spawner
from stdiobox.provider.catalog import load_catalog
from stdiobox.provider.descriptor import Provider
from stdiobox.refusals import Refusal
from stdiobox.settings import ConfigError, Settings
from stdiobox.store.store import open_store
from stdiobox.tasks import background, on_signal
from stdiobox.wire.server import Handler, Server, listen

STORE_RETRY_SECONDS = 2
# Calls that the end of the drain cuts off have this long to say so to their callers.
LAST_ANSWERS_SECONDS = 0.5

log = logs.get("serve")


@dataclass(frozen=True)
class Box:
    daemon: Daemon
    host: ServedProvider
    handler: Handler


@asynccontextmanager
async def open_box(
    settings: Settings, provider: Provider, spawner: Spawner, authenticator: Authenticator
) -> AsyncIterator[Box]:
    """Everything behind the port, with no listener and no signal handler."""
    async with open_daemon(settings, spawner) as daemon, daemon.host(provider) as host:
        creds = CredsTools(host.accounts, host.router, partial(_facts, daemon, provider))

        def run(call: Call) -> Awaitable[Outcome]:
            return host.calls.run(call, creds.work if call.tool in NAMES else None)

        offering = site.offering(host.catalog, run, daemon.counters)
        endpoint = McpEndpoint(authenticator, offering, settings.max_message_bytes)
        form = Form(host.accounts)
        paths = site.Site(
            endpoint.handle, form.handle, partial(daemon.health, provider), daemon.replay_guard.ready
        )
        daemon.shield.own_ports.update(port for port in (settings.port, settings.ops_port) if port)
        yield Box(daemon, host, paths.handle)


async def drain(server: Server, box: Box) -> None:
    """Run beside `server.run`, which then returns: stop accepting, let calls finish, then cut them off."""
    seconds = box.daemon.settings.drain_seconds
    log.info("draining", seconds=seconds)
    server.drain(seconds + LAST_ANSWERS_SECONDS)
    box.daemon.spawner.hurry()
    await trio.sleep(seconds)
    box.host.supervisor.stop_all()


def listener_on(host: str, port: int, setting: str) -> socket.socket:
    try:
        return listen(host, port)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise ConfigError([f"{setting} and BOX_HOST: cannot listen on {host}:{port}: {reason}"]) from None


async def serve(settings: Settings, provider: Provider, inherited: spawning.Inherited) -> None:
    stop = trio.Event()
    async with on_signal(stop.set), spawning.open_spawner(settings, [provider], inherited) as spawner:
        with listener_on(settings.host, settings.port, "BOX_PORT") as listener:
            await _wait_for_store(settings, provider, listener, stop)
            if not stop.is_set():
                async with open_box(settings, provider, spawner, Keystone(settings)) as box:
                    await _serve_until(stop, listener, box)
    log.info("stopped")


async def _serve_until(stop: trio.Event, listener: socket.socket, box: Box) -> None:
    settings, server = box.daemon.settings, Server(listener, box.handler)

    async def drain_at_stop() -> None:
        await stop.wait()
        await drain(server, box)

    async with AsyncExitStack() as stack:
        if settings.ops_port:
            from stdiobox.front.operations.listener import open_operations

            ops = stack.enter_context(listener_on(settings.host, settings.ops_port, "BOX_OPS_PORT"))
            await stack.enter_async_context(open_operations(ops, settings, box.host.calls))
        # What start-up allocated stays for good, so the collector need not look at it during calls.
        gc.collect()
        gc.freeze()
        log.info(
            "listening",
            host=settings.host,
            port=settings.port,
            provider=settings.provider,
            version=__version__,
        )
        async with background(drain_at_stop):
            await server.run()
    with trio.move_on_after(LAST_ANSWERS_SECONDS), suppress(Refusal):
        await box.daemon.audit_writer.flush()


async def _wait_for_store(
    settings: Settings, provider: Provider, listener: socket.socket, stop: trio.Event
) -> None:
    """A newer store, or a database that is away, does not end the box: it stays up to say so."""
    if (reason := await _store_fault(settings)) is None:
        return
    if reason.code != "store_schema_newer" and not settings.store_url:
        raise reason
    log.error(reason.code, message=reason.message, hint=reason.hint)
    async with background(
        Server(listener.dup(), site.without_store(settings, load_catalog(provider), reason).handle).run
    ):
        while not stop.is_set() and await _store_fault(settings):
            with trio.move_on_after(STORE_RETRY_SECONDS):
                await stop.wait()


async def _store_fault(settings: Settings) -> Refusal | None:
    try:
        await trio.to_thread.run_sync(lambda: open_store(settings).close())
    except Refusal as fault:
        return fault
    return None


def _facts(daemon: Daemon, provider: Provider) -> BoxFacts:
    install = daemon.spawner.installed(provider.name)
    return BoxFacts(
        install.key if install else "unknown",
        daemon.isolation,
        daemon.shield.mode(provider).value,
        tuple(daemon.shield.unswapped(provider)),
    )
