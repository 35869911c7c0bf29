"""The one statement that every call waits for on PostgreSQL.

It goes through libpq's non-blocking interface on the event loop: a thread would contend for the GIL twice
a round trip, just when the loop is busiest.
"""

from collections.abc import Mapping

import psycopg
import trio
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from stdiobox.store.opening import Store
from stdiobox.store.postgres import PATIENCE_SECONDS, Postgres, PostgresConnection, no_answer

_NAME = b"claim"
# The conflict names no index: two replicas that insert one row at the same instant can meet in either.
_STATEMENT = b"""
    WITH claimed AS (
        INSERT INTO spent_ids (digest, expires_at)
        SELECT * FROM unnest(string_to_array($1, ' '), CAST(string_to_array($2, ' ') AS BIGINT[]))
        ON CONFLICT DO NOTHING RETURNING digest)
    SELECT value, (SELECT string_agg(digest, ' ') FROM claimed) FROM meta WHERE key = 'revision'"""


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
                link = await self._link()
                link.send_query_prepared(_NAME, _parameters(expiries))
                answer = await _answer(link)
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

    async def _link(self) -> PGconn:
        if self._connection and not self._database.is_stale(self._connection):
            return self._connection.libpq
        self.close()
        self._connection = await self._store.run(self._database.connect, lane=self._lane)
        link = self._connection.libpq
        link.send_prepare(_NAME, _STATEMENT)
        await _answer(link)
        return link


def _parameters(expiries: Mapping[str, int]) -> list[bytes]:
    # In one order on every replica, so that overlapping batches cannot deadlock.
    digests = sorted(expiries)
    return [" ".join(digests).encode(), " ".join(str(expiries[each]) for each in digests).encode()]


async def _answer(link: PGconn) -> PGresult:
    while link.flush():
        await trio.lowlevel.wait_writable(link.socket)
    # Read to the end: a commit that fails is reported after the rows.
    results = []
    while True:
        while link.is_busy():
            await trio.lowlevel.wait_readable(link.socket)
            link.consume_input()
        if (result := link.get_result()) is None:
            break
        results.append(result)
    for result in results:
        if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
            raise psycopg.OperationalError(result.error_message.decode(errors="replace"))
    return results[0]
