"""What every call needs from the store before it may run: its assertion spent, and the revision."""

import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

import trio

from stdiobox.refusals import Refusal
from stdiobox.settings import Settings
from stdiobox.store.audit_writer import AuditWriter
from stdiobox.store.replay import ReplayMemory, Room, SpentId, digest_of, last_second, replayed
from stdiobox.store.sql import SqlConnection
from stdiobox.store.sqlite import Sqlite
from stdiobox.store.store import Store
from stdiobox.tasks import background

TEND_EVERY_SECONDS = 1
EXPIRED_AT_ONCE = 200


class ReplayGuard(Protocol):
    @property
    def remembered(self) -> int: ...

    @property
    def away(self) -> bool:
        """Whether the last trip to the database failed."""

    async def spend(self, jti: str, expires_at: float) -> int:
        """Accept `jti` once, remember it until the epoch `expires_at`, and return the present revision.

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
    away = False

    def __init__(self, store: Store, audit_writer: AuditWriter, limit: int) -> None:
        self._store = store
        self._audit_writer = audit_writer
        self._limit = limit
        self._room = Room(limit)
        self._memory = ReplayMemory()
        self._reader: SqlConnection | None = None

    @property
    def remembered(self) -> int:
        return len(self._memory)

    async def spend(self, jti: str, expires_at: float) -> int:
        digest = digest_of(jti)
        if digest in self._memory:
            raise replayed()
        if len(self._memory) >= self._limit:
            self._memory.expire(time.time(), EXPIRED_AT_ONCE)
        self._room.check(len(self._memory))
        self._audit_writer.check_room()
        revision = self._read_revision()
        until = last_second(expires_at)
        self._memory.add(digest, until)
        self._audit_writer.record_spent(SpentId(digest.hex(), until))
        return revision

    async def revision(self) -> int:
        return self._read_revision()

    async def ready(self) -> bool:
        """Also refreshes the store's key state."""
        try:
            with self._store.read():
                return self._audit_writer.has_room
        except Refusal:
            return False

    def recall(self) -> None:
        """Load what the last run spent. All of it, even past a limit that was lowered since."""
        with self._store.read() as tx:
            page = [SpentId("", int(time.time()))]
            while page := tx.spent.page(after=page[-1]):
                for spent in page:
                    self._memory.add(bytes.fromhex(spent.digest), spent.expires_at)

    async def run(self) -> None:
        try:
            while True:
                await trio.sleep(TEND_EVERY_SECONDS)
                await self.ready()
                while self._memory.expire(time.time(), EXPIRED_AT_ONCE):
                    await trio.lowlevel.checkpoint()
        finally:
            self._drop_reader()

    def _read_revision(self) -> int:
        # In WAL mode a reader waits for no writer, and this page is always cached: cheaper than a thread.
        try:
            self._reader = self._reader or self._store.database.connect()
            [(revision,)] = self._reader.execute(
                "SELECT value FROM meta WHERE key = 'revision'", ()
            ).fetchall()
        except sqlite3.Error as fault:
            self._drop_reader()
            raise self._store.database.explain(fault) from None
        return int(revision)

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
        replay_guard = MemoryReplayGuard(store, audit_writer, settings.replay_max_entries)
    else:
        from stdiobox.store.replay_postgres import PostgresReplayGuard

        replay_guard = PostgresReplayGuard(store, audit_writer, settings.replay_max_entries)
    await store.run(replay_guard.recall)
    async with background(replay_guard.run):
        yield replay_guard
