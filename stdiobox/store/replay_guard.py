"""What every call needs from the store before it may run: its assertion spent, and the revision."""

import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import trio

from stdiobox.refusals import Refusal
from stdiobox.settings import Settings
from stdiobox.store.audit_writer import AuditWriter
from stdiobox.store.clock import DOUBT_SECONDS, SteadyClock
from stdiobox.store.replay import (
    RECOUNT_EVERY_SECONDS,
    ReplayMemory,
    Room,
    SpentId,
    digest_of,
    last_second,
    replayed,
)
from stdiobox.store.sql import Replaced, SqlConnection
from stdiobox.store.sqlite import Sqlite
from stdiobox.store.store import Store
from stdiobox.store.watch import StoreWatch, not_the_same
from stdiobox.tasks import background

TEND_EVERY_SECONDS = 1
EXPIRED_AT_ONCE = 200


class ReplayGuard(Protocol):
    @property
    def remembered(self) -> int: ...

    @property
    def away(self) -> bool:
        """Whether the last trip to the database failed."""

    async def spend(self, jti: str, expires_at: float, subject: str = "") -> int:
        """Accept `jti` once, remember it until the epoch `expires_at`, and return the present revision.

        It counts against the share of `subject`.
        Raises Refusal: `identity_rejected` for a replay or a full memory, else `store_unavailable`.
        """

    async def revision(self) -> int:
        """At least as new as every change acknowledged before this was called."""

    async def ready(self) -> bool:
        """Whether a call would get past the store now."""

    def recall(self) -> None:
        """Blocks. Once, before the first call: learn what was spent before this box started."""

    async def run(self) -> None:
        """The background work; it never returns."""


class MemoryReplayGuard:
    def __init__(self, store: Store, database: Sqlite, audit_writer: AuditWriter, limit: int) -> None:
        self._store = store
        self._database = database
        self._audit_writer = audit_writer
        self._room = Room(limit, store.keys.sub_hash)
        self._watch = StoreWatch(store)
        self._probes = trio.CapacityLimiter(1)
        self._clock = SteadyClock()
        self._memory = ReplayMemory()
        # What had expired at the start, by a clock that may have been ahead. It takes nobody's room.
        self._lapsed = ReplayMemory()
        self._reader: SqlConnection | None = None
        self._last_read: tuple[object, int] = None, 0

    @property
    def remembered(self) -> int:
        return len(self._memory)

    @property
    def away(self) -> bool:
        return self._watch.replaced

    async def spend(self, jti: str, expires_at: float, subject: str = "") -> int:
        digest = digest_of(jti)
        if digest in self._memory or (self._lapsed and digest in self._lapsed):
            raise replayed()
        if len(self._memory) >= self._room.reserve_from:
            self._memory.expire(self._clock.now(), EXPIRED_AT_ONCE)
        self._room.check(len(self._memory), subject)
        self._audit_writer.check_room()
        revision = self._read_revision()
        until = last_second(expires_at)
        self._memory.add(digest, until)
        self._room.count(subject)
        self._audit_writer.record_spent(SpentId(digest.hex(), until))
        return revision

    async def revision(self) -> int:
        return self._read_revision()

    async def ready(self) -> bool:
        try:
            self._read_revision()
            await self._store.run(self._glance, lane=self._probes)
        except Refusal:
            return False
        return self._audit_writer.has_room

    def recall(self) -> None:
        """Load what the last run spent. All of it, even past a limit that was lowered since."""
        self._database.watch_files()
        with self._store.read() as tx:
            now, page = int(time.time()), [SpentId("", 0)]
            while page := tx.spent.page(after=page[-1]):
                for spent in page:
                    memory = self._memory if spent.expires_at >= now else self._lapsed
                    memory.add(bytes.fromhex(spent.digest), spent.expires_at)
        self._recount()

    async def run(self) -> None:
        try:
            async with background(self._watch.run, self._recount_forever, self._forget_lapsed):
                while True:
                    await trio.sleep(TEND_EVERY_SECONDS)
                    while self._memory.expire(self._clock.now(), EXPIRED_AT_ONCE):
                        await trio.lowlevel.checkpoint()
        finally:
            self._drop_reader()

    async def _forget_lapsed(self) -> None:
        await trio.sleep(DOUBT_SECONDS)
        self._lapsed = ReplayMemory()

    async def _recount_forever(self) -> None:
        while True:
            await trio.sleep(RECOUNT_EVERY_SECONDS)
            with suppress(Refusal):
                await self._store.run(self._recount)

    def _recount(self) -> None:
        with self._store.read() as tx:
            self._room.recount(tx.spent, self.remembered)

    def _glance(self) -> None:
        with self._store.read():
            pass

    def _read_revision(self) -> int:
        # The mark is taken first, so a commit that this read misses changes it.
        if (mark := self._database.mark()) is not None and mark == self._last_read[0]:
            return self._watch.admit(self._last_read[1])
        # In WAL mode a reader waits for no writer, and this page is always cached: cheaper than a thread.
        try:
            self._database.check_in_place()
            self._reader = self._reader or self._database.connect(lock_wait_seconds=0)
            [(revision,)] = self._reader.execute(
                "SELECT value FROM meta WHERE key = 'revision'", ()
            ).fetchall()
        except Replaced as fault:
            self._watch.notice(fault)
            raise not_the_same() from None
        except sqlite3.Error as fault:
            self._drop_reader()
            raise self._database.explain(fault) from None
        self._last_read = mark, int(revision)
        return self._watch.admit(int(revision))

    def _drop_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None


@asynccontextmanager
async def open_replay_guard(
    store: Store, audit_writer: AuditWriter, settings: Settings
) -> AsyncIterator[ReplayGuard]:
    replay_guard: ReplayGuard
    if isinstance(store.database, Sqlite):
        replay_guard = MemoryReplayGuard(store, store.database, audit_writer, settings.replay_max_entries)
    else:
        from stdiobox.store.replay_postgres import PostgresReplayGuard

        replay_guard = PostgresReplayGuard(store, audit_writer, settings.replay_max_entries)
    await store.run(replay_guard.recall)
    async with background(replay_guard.run):
        yield replay_guard
