"""Putting the rooms together: what a daemon has once, and what it has for each provider."""

import resource
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial

import trio

from stdiobox import logs
from stdiobox.accounts.operations import Accounts
from stdiobox.accounts.router import Router
from stdiobox.calls import CallPath
from stdiobox.counters import Counters
from stdiobox.daemon.spawning import NOT_LAUNCHED, Inherited, open_spawner
from stdiobox.egress.shield import Shield, open_shield
from stdiobox.instances.starter import Starter
from stdiobox.instances.supervisor import Supervisor, open_supervisor
from stdiobox.processes.children import Slots, Spawner
from stdiobox.processes.root import kernel
from stdiobox.provider.catalog import Catalog, load_catalog
from stdiobox.provider.descriptor import Provider
from stdiobox.refusals import Refusal
from stdiobox.settings import Settings
from stdiobox.store.audit_writer import AuditWriter, open_audit_writer
from stdiobox.store.replay_guard import ReplayGuard, open_replay_guard
from stdiobox.store.status import clear_status, write_status
from stdiobox.store.store import Store, open_store
from stdiobox.tasks import background

STATUS_SECONDS = 10
CLEAR_STATUS_SECONDS = 1
HASHED_SUBJECTS = 1024
WANTED_OPEN_FILES = 16384

log = logs.get("box")


@dataclass(frozen=True)
class ServedProvider:
    """One provider, being served."""

    provider: Provider
    catalog: Catalog
    supervisor: Supervisor
    accounts: Accounts
    router: Router
    calls: CallPath


@dataclass(frozen=True)
class Daemon:
    settings: Settings
    spawner: Spawner
    store: Store
    audit_writer: AuditWriter
    replay_guard: ReplayGuard
    shield: Shield
    slots: Slots = field(default_factory=Slots)
    counters: Counters = field(default_factory=Counters)
    hosts: list[ServedProvider] = field(default_factory=list)

    @asynccontextmanager
    async def host(self, provider: Provider) -> AsyncIterator[ServedProvider]:
        """Raises ConfigError. Leaving stops the provider's children."""
        self.shield.require(provider)
        catalog, router = load_catalog(provider), Router(self.store, provider)
        starter = Starter(provider, self.spawner, self.slots, self.shield, self.settings, self.counters)
        async with open_supervisor(starter, catalog, self.audit_writer.record, self.store) as supervisor:
            accounts = Accounts(
                self.store,
                provider,
                self.settings,
                self.shield.outbound,
                supervisor,
                self.counters,
                self.audit_writer.observers,
            )
            calls = CallPath(
                provider,
                starter.kind,
                catalog,
                router,
                supervisor,
                self.replay_guard,
                self.audit_writer,
                self.counters,
                lru_cache(HASHED_SUBJECTS)(self.store.keys.sub_hash),
            )
            host = ServedProvider(provider, catalog, supervisor, accounts, router, calls)
            self.hosts.append(host)
            try:
                async with background(
                    partial(supervisor.follow_store, self.replay_guard.revision, router.editions)
                ):
                    await self.write_status()
                    yield host
            finally:
                self.hosts.remove(host)

    @property
    def isolation(self) -> str:
        """Not claimed before a child has really started under it."""
        return self.spawner.isolation.value if self.counters.instance_starts_total else "unknown"

    def health(self, provider: Provider) -> dict[str, object]:
        install = self.spawner.installed(provider.name)
        store = "unavailable" if self.replay_guard.away else self.store.key_state
        return {
            "status": "ok" if store == "ok" else "degraded",
            "store": store,
            "isolation": self.isolation,
            "install": asdict(install) if install else "unknown",
            "shield": self.shield.mode(provider).value,
        }

    def status(self) -> dict[str, object]:
        views = {
            profile: view
            for host in self.hosts
            for profile in host.supervisor.profiles()
            if (view := host.supervisor.view(profile))
        }
        by_state = Counter(view.state.value for view in views.values())
        return {
            **self._health_of_all(),
            **vars(self.counters),
            "calls_total": dict(self.counters.calls_total),
            "refusals_total": self.counters.refusals_total.total(),
            "refusals_by_code": dict(self.counters.refusals_total),
            "instances": {
                "running": by_state["running"],
                "limit": self.settings.max_instances * max(1, len(self.hosts)),
                "by_state": by_state,
            },
            "tools_snapshot_drift": {
                profile: asdict(view.drift) for profile, view in views.items() if view.drift
            },
        }

    def _health_of_all(self) -> dict[str, object]:
        """What differs between several providers is `mixed`, and is told for each."""
        each = {host.provider.name: self.health(host.provider) for host in self.hosts}
        whole: dict[str, object] = {}
        for name, value in (pair for health in each.values() for pair in health.items()):
            whole[name] = value if whole.get(name, value) == value else "mixed"
        return whole | ({"providers": each} if len(each) > 1 else {})

    async def write_status(self) -> None:
        # The journal reports a store that is full or away; a missed status reads as "not running".
        with suppress(Refusal):
            await self.store.run(write_status, self.store, self.status())

    async def tend_forever(self) -> None:
        while True:
            await trio.sleep(STATUS_SECONDS)
            kernel.return_free_memory()
            await self.write_status()


@asynccontextmanager
async def open_daemon(settings: Settings, spawner: Spawner) -> AsyncIterator[Daemon]:
    """Raises Refusal when the store cannot be opened."""
    _raise_open_files()
    with await trio.to_thread.run_sync(open_store, settings) as store:
        if store.key_state != "ok":
            log.warning("store_key_mismatch", hint="Run `credsctl store rekey`, or enter the secrets again.")
        async with (
            open_audit_writer(store, settings) as audit_writer,
            open_replay_guard(store, audit_writer, settings) as replay_guard,
            open_shield(settings, spawner, audit_writer.record) as shield,
        ):
            daemon = Daemon(settings, spawner, store, audit_writer, replay_guard, shield)
            try:
                async with background(daemon.tend_forever):
                    yield daemon
            finally:
                with trio.move_on_after(CLEAR_STATUS_SECONDS, shield=True), suppress(Refusal):
                    await store.run(clear_status, store)


@asynccontextmanager
async def open_starter(
    settings: Settings, provider: Provider, inherited: Inherited = NOT_LAUNCHED
) -> AsyncIterator[Starter]:
    """For commands that start one child and need no store. The shield's refusals go to the log alone."""
    async with (
        open_spawner(settings, [provider], inherited) as spawner,
        open_shield(settings, spawner, lambda _row: None) as shield,
    ):
        yield Starter(provider, spawner, Slots(), shield, settings, Counters())


def _raise_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_OPEN_FILES)), hard))
