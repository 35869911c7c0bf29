"""Admission for replicas on PostgreSQL: calls that arrive during one round trip share the next."""

import time
from contextlib import closing
from dataclasses import dataclass, field

import trio

from stdiobox import logs
from stdiobox.refusals import Refusal
from stdiobox.store import replay_refusals
from stdiobox.store.claims import Claims
from stdiobox.store.journal import Journal
from stdiobox.store.opening import Store
from stdiobox.store.replay import digest_of, last_second
from stdiobox.store.sql import unavailable
from stdiobox.tasks import beside

WAIT_SECONDS = 5
READY_WAIT_SECONDS = 2
TEND_EVERY_SECONDS = 1
RECOUNT_EVERY_SECONDS = 10

log = logs.get("store")


@dataclass
class Trip:
    """One statement. It leaves after its last caller joined, so its revision is fresh for them all."""

    wanted: dict[str, int] = field(default_factory=dict)
    boarded: trio.Event = field(default_factory=trio.Event)
    returned: trio.Event = field(default_factory=trio.Event)
    revision: int | None = None
    claimed: set[str] = field(default_factory=set)


class SharedAdmission:
    def __init__(self, store: Store, journal: Journal, limit: int) -> None:
        self._store = store
        self._journal = journal
        self._limit = limit
        self._next = Trip()
        self._claims = Claims(store)
        self.away = False
        # Every replica's ids at the last count, and ours since.
        self.remembered = 0

    async def spend(self, jti: str, expires_at: float) -> int:
        self._journal.check_room()
        if self.remembered >= self._limit:
            raise replay_refusals.memory_full(self._limit)
        trip, digest = self._next, digest_of(jti).hex()
        if digest in trip.wanted:
            raise replay_refusals.replayed()
        trip.wanted[digest] = last_second(expires_at)
        try:
            revision = await self._travel(trip)
        finally:
            # A caller who gives up before the trip leaves has spent nothing, and takes no memory.
            del trip.wanted[digest]
        if digest not in trip.claimed:
            raise replay_refusals.replayed()
        return revision

    async def revision(self) -> int:
        return await self._travel(self._next)

    async def ready(self) -> bool:
        with trio.move_on_after(READY_WAIT_SECONDS):
            try:
                await self.revision()
            except Refusal:
                return False
            return self._journal.has_room
        return False

    def recall(self) -> None:
        with self._store.read() as tx:
            self.remembered = tx.spent.count(int(time.time()))

    async def run(self) -> None:
        with closing(self._claims):
            async with beside(self._tend):
                while True:
                    await self._next.boarded.wait()
                    trip, self._next = self._next, Trip()
                    await self._make(trip)
                    trip.returned.set()

    async def _travel(self, trip: Trip) -> int:
        trip.boarded.set()
        with trio.move_on_after(WAIT_SECONDS):
            await trip.returned.wait()
        if trip.revision is None:
            # The cause names the database's host and user, so it goes to the log and not to callers.
            raise unavailable(
                "the database cannot be reached, so the call was not run",
                "Try again shortly; the box reconnects by itself.",
            )
        return trip.revision

    async def _make(self, trip: Trip) -> None:
        try:
            trip.revision, trip.claimed = await self._claims.claim(trip.wanted)
        except Refusal as fault:
            if not self.away:
                log.error("database_away", message=fault.message, hint=fault.hint)
            self.away = True
        else:
            if self.away:
                log.info("database_back")
            self.away = False
            self.remembered += len(trip.claimed)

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
