"""Which assertions have been spent: as digests of their `jti`, in memory and in their table."""

import hashlib
import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import trio

from stdiobox import logs, stamps
from stdiobox.refusals import Refusal
from stdiobox.store.sql import Sql

# 96 bits: with ten million remembered, a fresh id is mistaken for one of them once in 10**21 calls.
DIGEST_BYTES = 12
SHARDS = 4096
END_OF_TIME = 2**53
PAGE_ROWS = 5000
# The door's assertions last 240 s, and 30 s of clock skew are allowed.
USUAL_MEMORY_SECONDS = 270
# One part in this many is the reserve.
RESERVE_PARTS = 10
COUNTED_SUBJECTS = 50_000
HEAVIEST_SUBJECTS = 100
RECOUNT_EVERY_SECONDS = 10


def digest_of(jti: str) -> bytes:
    return hashlib.blake2b(jti.encode(errors="surrogatepass"), digest_size=DIGEST_BYTES).digest()


def last_second(expires_at: float) -> int:
    """Whatever an assertion says, a number that both databases take: one bad value would fail its batch."""
    return math.ceil(min(expires_at, END_OF_TIME))


class ReplayMemory:
    """Digests packed into byte arrays: some 30 bytes an entry, where a dict of strings takes 150.

    Each is held twice: in its shard, to be found, and under its last second, to be forgotten without a scan.
    """

    def __init__(self) -> None:
        self._shards: dict[int, bytearray] = {}
        self._by_second: dict[int, bytearray] = {}
        self._seconds: list[int] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._shard(digest)

    def add(self, digest: bytes, expires_at: int) -> None:
        if expires_at not in self._by_second:
            self._by_second[expires_at] = bytearray()
            heapq.heappush(self._seconds, expires_at)
        self._by_second[expires_at] += digest
        self._shard(digest).extend(digest)
        self._count += 1

    def expire(self, now: float, at_most: int) -> int:
        """Forget up to `at_most` entries whose time has passed. Returns how many."""
        forgotten = 0
        while forgotten < at_most and self._seconds and self._seconds[0] < now:
            due = self._by_second[self._seconds[0]]
            digest = bytes(due[:DIGEST_BYTES])
            del due[:DIGEST_BYTES]
            if not due:
                del self._by_second[heapq.heappop(self._seconds)]
            shard = self._shard(digest)
            start = shard.index(digest)
            del shard[start : start + DIGEST_BYTES]
            forgotten += 1
        self._count -= forgotten
        return forgotten

    def _shard(self, digest: bytes) -> bytearray:
        number = (digest[0] << 8 | digest[1]) % SHARDS
        shard = self._shards.get(number)
        if shard is None:
            shard = self._shards[number] = bytearray()
        return shard


class SpentId(NamedTuple):
    digest: str
    expires_at: int


class SpentIdTable:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql

    def add(self, spent: Sequence[SpentId]) -> None:
        if spent:
            self._sql.append("spent_ids", {"digest": str, "expires_at": int}, spent, "ON CONFLICT DO NOTHING")

    def page(self, after: SpentId) -> list[SpentId]:
        rows = self._sql.rows(
            "SELECT digest, expires_at FROM spent_ids WHERE (expires_at, digest) > (?, ?)"
            f" ORDER BY expires_at, digest LIMIT {PAGE_ROWS}",
            after.expires_at,
            after.digest,
        )
        return [SpentId(*row) for row in rows]

    def count(self, now: int) -> int:
        return int(self._sql.value("SELECT COUNT(*) FROM spent_ids WHERE expires_at >= ?", now))

    def heaviest(self) -> dict[str, int]:
        """Who spent most lately. Only the audit knows, for other replicas and for the time before a start."""
        return dict(
            self._sql.rows(
                "SELECT sub, COUNT(*) FROM audit WHERE at >= ? AND jti IS NOT NULL"
                f" GROUP BY sub ORDER BY 2 DESC LIMIT {HEAVIEST_SUBJECTS}",
                stamps.stamp(time.time() - USUAL_MEMORY_SECONDS),
            )
        )

    def delete_page(self, before: int) -> bool:
        """Delete the oldest ids that expired before that epoch. True when there may be more."""
        oldest = (
            "SELECT expires_at, digest FROM spent_ids WHERE expires_at < ?"
            f" ORDER BY expires_at, digest LIMIT {PAGE_ROWS}"
        )
        statement = f"DELETE FROM spent_ids WHERE expires_at < ? AND (expires_at, digest) IN ({oldest})"
        return self._sql.run(statement, before, before) == PAGE_ROWS


class Room:
    """The memory's last tenth is a reserve: a subject gets of it only while it holds less than is free."""

    def __init__(self, limit: int, sub_hash: Callable[[str], str]) -> None:
        self._limit = limit
        self._sub_hash = sub_hash
        self.reserve_from = limit - limit // RESERVE_PARTS
        # What each subject spent in this period and in the last: at least what it still holds.
        self._spent: Counter[int] = Counter()
        self._spent_before: Counter[int] = Counter()
        self._heaviest: dict[str, int] = {}
        self._period_ends = self._quiet_until = -math.inf

    def check(self, remembered: int, subject: str) -> None:
        if remembered < self.reserve_from:
            return
        self._turn_period()
        here = self._spent[hash(subject)] + self._spent_before[hash(subject)]
        if max(here, self._heaviest.get(subject, 0)) < self._limit - remembered:
            return
        # The refusal leaves no audit row, so the log says it, once for each spell.
        if trio.current_time() >= self._quiet_until:
            logs.get("store").warning(
                "replay_memory_full",
                limit=self._limit,
                remembered=remembered,
                sub_hash=self._sub_hash(subject),
                hint="Those who hold most of it are refused. Slow them, or raise BOX_REPLAY_MAX_ENTRIES.",
            )
        self._quiet_until = trio.current_time() + USUAL_MEMORY_SECONDS
        raise memory_full(self._limit, for_all=remembered >= self._limit)

    def count(self, subject: str) -> None:
        self._turn_period()
        if len(self._spent) < COUNTED_SUBJECTS or hash(subject) in self._spent:
            self._spent[hash(subject)] += 1

    def recount(self, spent: SpentIdTable, remembered: int) -> None:
        """Blocks."""
        self._heaviest = spent.heaviest() if remembered >= self.reserve_from else {}

    def _turn_period(self) -> None:
        if (now := trio.current_time()) >= self._period_ends:
            just_ended = now < self._period_ends + USUAL_MEMORY_SECONDS
            self._spent_before, self._spent = self._spent if just_ended else Counter(), Counter()
            self._period_ends = now + USUAL_MEMORY_SECONDS


def replayed() -> Refusal:
    return Refusal(
        "identity_rejected",
        "The identity assertion was already used: each jti pays for one call, and this is a replay.",
        "The door signs a new assertion for every call. If a proxy sent this request twice, "
        "the first may have run.",
    )


def memory_full(limit: int, *, for_all: bool) -> Refusal:
    reserve = "" if for_all else " What is left is kept for callers who made fewer calls than you."
    return Refusal(
        "identity_rejected",
        f"The replay memory is full: it holds {limit} assertions, which is {limit // USUAL_MEMORY_SECONDS} "
        f"calls a second when each is remembered for {USUAL_MEMORY_SECONDS} s.{reserve}",
        "Try again shortly. An administrator can raise BOX_REPLAY_MAX_ENTRIES.",
        retryable=True,
    )
