"""The replay guard of replicas on PostgreSQL: calls that arrive during one round trip share the next.

The statement goes through libpq's non-blocking interface on the event loop: a thread would contend for the
GIL twice a round trip, just when the loop is busiest.
"""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field

import psycopg
import trio
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from stdiobox import logs
from stdiobox.refusals import Refusal
from stdiobox.store import replay
from stdiobox.store.audit_writer import AuditWriter
from stdiobox.store.postgres import PATIENCE_SECONDS, Postgres, PostgresConnection, no_answer
from stdiobox.store.replay import digest_of, last_second
from stdiobox.store.sql import Outage, unavailable
from stdiobox.store.store import Store
from stdiobox.tasks import background

_NAME = b"claim"
# The conflict names no index: two replicas that insert one row at the same instant can meet in either.
_STATEMENT = b"""
    WITH claimed AS (
        INSERT INTO spent_ids (digest, expires_at)
        SELECT * FROM unnest(string_to_array($1, ' '), CAST(string_to_array($2, ' ') AS BIGINT[]))
        ON CONFLICT DO NOTHING RETURNING digest)
    SELECT value, (SELECT string_agg(digest, ' ') FROM claimed) FROM meta WHERE key = 'revision'"""
WAIT_SECONDS = 5
READY_WAIT_SECONDS = 2
TEND_EVERY_SECONDS = 1
RECOUNT_EVERY_SECONDS = 10

log = logs.get("store")


class Claims:
    """A connection of its own, for one task."""

    def __init__(self, store: Store) -> None:
        assert isinstance(store.database, Postgres)
        self._store = store
        self._database = store.database
        self._connection: PostgresConnection | None = None
        self._lane = trio.CapacityLimiter(1)

    async def claim(self, expiries: Mapping[str, int]) -> tuple[int, set[str]]:
        """The revision, and those digests that nobody had spent before. They are on disk by then."""
        try:
            with trio.move_on_after(PATIENCE_SECONDS):
                libpq = await self._libpq()
                libpq.send_query_prepared(_NAME, _parameters(expiries))
                answer = await _answer(libpq)
                revision, claimed = answer.get_value(0, 0), answer.get_value(0, 1)
                return int(revision or 0), set((claimed or b"").decode().split())
            raise no_answer()
        except psycopg.Error as fault:
            self.close()
            raise self._database.explain(fault) from None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    async def _libpq(self) -> PGconn:
        if self._connection and not self._database.is_stale(self._connection):
            return self._connection.libpq
        self.close()
        self._connection = await self._store.run(self._database.connect, lane=self._lane)
        libpq = self._connection.libpq
        libpq.send_prepare(_NAME, _STATEMENT)
        await _answer(libpq)
        return libpq


def _parameters(expiries: Mapping[str, int]) -> list[bytes]:
    # In one order on every replica, so that overlapping batches cannot deadlock.
    digests = sorted(expiries)
    return [" ".join(digests).encode(), " ".join(str(expiries[each]) for each in digests).encode()]


async def _answer(libpq: PGconn) -> PGresult:
    while libpq.flush():
        await trio.lowlevel.wait_writable(libpq.socket)
    # Read to the end: a commit that fails is reported after the rows.
    results = []
    while True:
        while libpq.is_busy():
            await trio.lowlevel.wait_readable(libpq.socket)
            libpq.consume_input()
        if (result := libpq.get_result()) is None:
            break
        results.append(result)
    for result in results:
        if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
            raise psycopg.OperationalError(result.error_message.decode(errors="replace"))
    return results[0]


@dataclass
class ClaimBatch:
    """One statement. It leaves after its last caller joined, so its revision is fresh for them all."""

    wanted: dict[str, int] = field(default_factory=dict)
    boarded: trio.Event = field(default_factory=trio.Event)
    returned: trio.Event = field(default_factory=trio.Event)
    revision: int | None = None
    claimed: set[str] = field(default_factory=set)


class PostgresReplayGuard:
    def __init__(self, store: Store, audit_writer: AuditWriter, limit: int) -> None:
        self._store = store
        self._audit_writer = audit_writer
        self._limit = limit
        self._room = replay.Room(limit)
        self._next = ClaimBatch()
        self._claims = Claims(store)
        self.away = False
        # Every replica's ids at the last count, and ours since.
        self.remembered = 0

    async def spend(self, jti: str, expires_at: float) -> int:
        self._audit_writer.check_room()
        self._room.check(self.remembered)
        batch, digest = self._next, digest_of(jti).hex()
        if digest in batch.wanted:
            raise replay.replayed()
        batch.wanted[digest] = last_second(expires_at)
        try:
            revision = await self._travel(batch)
        finally:
            # A caller who gives up before the trip leaves has spent nothing, and takes no memory.
            del batch.wanted[digest]
        if digest not in batch.claimed:
            raise replay.replayed()
        return revision

    async def revision(self) -> int:
        return await self._travel(self._next)

    async def ready(self) -> bool:
        with trio.move_on_after(READY_WAIT_SECONDS):
            try:
                await self.revision()
            except Refusal:
                return False
            return self._audit_writer.has_room
        return False

    def recall(self) -> None:
        with self._store.read() as tx:
            self.remembered = tx.spent.count(int(time.time()))

    async def run(self) -> None:
        with closing(self._claims):
            async with background(self._tend):
                while True:
                    await self._next.boarded.wait()
                    batch, self._next = self._next, ClaimBatch()
                    await self._make(batch)
                    batch.returned.set()

    async def _travel(self, batch: ClaimBatch) -> int:
        batch.boarded.set()
        with trio.move_on_after(WAIT_SECONDS):
            await batch.returned.wait()
        if batch.revision is None:
            # The cause names the database's host and user, so it goes to the log and not to callers.
            raise unavailable(
                "the database cannot be reached, so the call was not run",
                "Try again shortly; the box reconnects by itself.",
                Outage,
            )
        return batch.revision

    async def _make(self, batch: ClaimBatch) -> None:
        try:
            batch.revision, batch.claimed = await self._claims.claim(batch.wanted)
        except Refusal as fault:
            if not self.away:
                log.error("database_away", message=fault.message, hint=fault.hint)
            self.away = True
        else:
            if self.away:
                log.info("database_back")
            self.away = False
            self.remembered += len(batch.claimed)

    async def _tend(self) -> None:
        """Keep the store's key state and the count of remembered ids fresh."""
        recount_at = trio.current_time() + RECOUNT_EVERY_SECONDS
        while True:
            await trio.sleep(TEND_EVERY_SECONDS)
            due = trio.current_time() >= recount_at or self.remembered >= self._limit
            if due:
                recount_at = trio.current_time() + RECOUNT_EVERY_SECONDS
            try:
                await self._store.run(self.recall if due else self._glance)
            except Refusal as fault:
                log.debug("store_glance_failed", message=fault.message)

    def _glance(self) -> None:
        with self._store.read():
            pass
