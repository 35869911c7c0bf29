"""Admission for one box on SQLite. It never yields to the scheduler and never waits for a write."""

import sqlite3
import time

import trio

from stdiobox.refusals import Refusal
from stdiobox.store import replay_refusals
from stdiobox.store.journal import Journal
from stdiobox.store.opening import Store
from stdiobox.store.replay import ReplayMemory, digest_of, last_second
from stdiobox.store.spent import SpentId
from stdiobox.store.sql import Connection

TEND_EVERY_SECONDS = 1
EXPIRED_AT_ONCE = 200


class LocalAdmission:
    away = False

    def __init__(self, store: Store, journal: Journal, limit: int) -> None:
        self._store = store
        self._journal = journal
        self._limit = limit
        self._memory = ReplayMemory()
        self._reader: Connection | None = None

    @property
    def remembered(self) -> int:
        return len(self._memory)

    async def spend(self, jti: str, expires_at: float) -> int:
        digest = digest_of(jti)
        if digest in self._memory:
            raise replay_refusals.replayed()
        if len(self._memory) >= self._limit:
            self._memory.expire(time.time(), EXPIRED_AT_ONCE)
            if len(self._memory) >= self._limit:
                raise replay_refusals.memory_full(self._limit)
        self._journal.check_room()
        revision = self._read_revision()
        until = last_second(expires_at)
        self._memory.add(digest, until)
        self._journal.record_spent(SpentId(digest.hex(), until))
        return revision

    async def revision(self) -> int:
        return self._read_revision()

    async def ready(self) -> bool:
        """Also refreshes the store's key state."""
        try:
            with self._store.read():
                return self._journal.has_room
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
