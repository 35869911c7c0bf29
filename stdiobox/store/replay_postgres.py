"""The replay guard of replicas on PostgreSQL: calls that arrive during one round trip share the next.

The statement goes through libpq's non-blocking interface on the event loop: a thread would contend for the
GIL twice a round trip, just when the loop is busiest.
"""

import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

import psycopg
import trio
from psycopg.pq import Escaping, ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from stdiobox import logs
from stdiobox.refusals import Refusal
from stdiobox.store import replay
from stdiobox.store.audit_writer import AuditWriter
from stdiobox.store.postgres import PATIENCE_SECONDS, Postgres, PostgresConnection, no_answer
from stdiobox.store.replay import RECOUNT_EVERY_SECONDS, digest_of, last_second
from stdiobox.store.sql import Access, Outage, unavailable
from stdiobox.store.store import Store
from stdiobox.store.watch import StoreWatch
from stdiobox.tasks import background

# The conflict names no index: two replicas that insert one row at the same instant can meet in either.
_STATEMENT = b"""
    WITH claimed AS (
        INSERT INTO spent_ids (digest, expires_at)
        SELECT * FROM unnest(string_to_array(%b, ' '), CAST(string_to_array(%b, ' ') AS BIGINT[]))
        ON CONFLICT DO NOTHING RETURNING digest)
    SELECT value, (SELECT string_agg(digest, ' ') FROM claimed) FROM meta WHERE key = 'revision'"""
WAIT_SECONDS = 5
READY_WAIT_SECONDS = 2
TEND_EVERY_SECONDS = 1

log = logs.get("store")


class Claims:
    """A connection of its own, for one task."""

    def __init__(self, store: Store) -> None:
        assert isinstance(store.database, Postgres)
        self._store = store
        self._database = store.database
        self._connection: PostgresConnection | None = None
        self._lane = trio.CapacityLimiter(1)
        self._begin = "; ".join(self._database.dialect.begin[Access.APPEND]).encode()

    async def claim(self, expiries: Mapping[str, int]) -> tuple[int, set[str]]:
        """The revision, and those digests that nobody had spent before. They are on disk by then."""
        try:
            with trio.move_on_after(PATIENCE_SECONDS):
                libpq = await self._libpq()
                # One message, so one round trip; nothing is prepared, since a pooler may switch sessions.
                statement = _STATEMENT % tuple(map(Escaping(libpq).escape_literal, _parameters(expiries)))
                libpq.send_query(b"%b; %b; COMMIT" % (self._begin, statement))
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
        return self._connection.libpq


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
    # The last is that of COMMIT.
    return results[-2]


@dataclass
class ClaimBatch:
    """One statement. It leaves after its last caller joined, so its revision is fresh for them all."""

    wanted: dict[str, int] = field(default_factory=dict)
    boarded: trio.Event = field(default_factory=trio.Event)
    returned: trio.Event = field(default_factory=trio.Event)
    revision: int | None = None
    refusal: Refusal | None = None
    claimed: set[str] = field(default_factory=set)


class PostgresReplayGuard:
    def __init__(self, store: Store, audit_writer: AuditWriter, limit: int) -> None:
        self._store = store
        self._audit_writer = audit_writer
        self._room = replay.Room(limit, store.keys.sub_hash)
        self._watch = StoreWatch(store)
        self._next = ClaimBatch()
        self._claims = Claims(store)
        self._unreachable = False
        # Every replica's ids at the last count, and ours since.
        self.remembered = 0
        self._travelling = 0

    @property
    def away(self) -> bool:
        return self._unreachable or self._watch.replaced

    async def spend(self, jti: str, expires_at: float, subject: str = "") -> int:
        self._audit_writer.check_room()
        self._room.check(self.remembered + self._travelling, subject)
        batch, digest = self._next, digest_of(jti).hex()
        if digest in batch.wanted:
            raise replay.replayed()
        batch.wanted[digest] = last_second(expires_at)
        self._travelling += 1
        self._room.count(subject)
        try:
            revision = await self._travel(batch)
        finally:
            self._travelling -= 1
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

    def recall(self, *, by_subject: bool = True) -> None:
        with self._store.read() as tx:
            self.remembered = tx.spent.count(int(time.time()))
            if by_subject:
                self._room.recount(tx.spent, self.remembered)

    async def run(self) -> None:
        with closing(self._claims):
            async with background(self._tend, self._watch.run):
                while True:
                    await self._next.boarded.wait()
                    batch, self._next = self._next, ClaimBatch()
                    await self._make(batch)
                    batch.returned.set()

    async def _travel(self, batch: ClaimBatch) -> int:
        batch.boarded.set()
        with trio.move_on_after(WAIT_SECONDS):
            await batch.returned.wait()
        if batch.refusal:
            raise batch.refusal.copy()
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
            revision, batch.claimed = await self._claims.claim(batch.wanted)
        except Refusal as fault:
            if not self._unreachable:
                log.error("database_away", message=fault.message, hint=fault.hint)
            self._unreachable = True
            return
        if self._unreachable:
            log.info("database_back")
        self._unreachable = False
        self.remembered += len(batch.claimed)
        try:
            batch.revision = self._watch.admit(revision)
        except Refusal as refusal:
            batch.refusal = refusal.copy()

    async def _tend(self) -> None:
        """Keep the count of remembered ids fresh: every second while somebody may be refused by it."""
        recount_at = trio.current_time() + RECOUNT_EVERY_SECONDS
        while True:
            await trio.sleep(TEND_EVERY_SECONDS)
            if due := trio.current_time() >= recount_at:
                recount_at = trio.current_time() + RECOUNT_EVERY_SECONDS
            if due or self.remembered >= self._room.reserve_from:
                with suppress(Refusal):
                    await self._store.run(partial(self.recall, by_subject=due))
