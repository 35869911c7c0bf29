"""Assertions that have paid for a call, as digests of their `jti` with the time they may be forgotten."""

from collections.abc import Sequence
from typing import NamedTuple

from stdiobox.store.sql import Sql

PAGE_ROWS = 5000


class SpentId(NamedTuple):
    digest: str
    expires_at: int


class SpentIds:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql

    def add(self, spent: Sequence[SpentId]) -> None:
        if spent:
            self._sql.append("spent_ids", {"digest": str, "expires_at": int}, spent, "ON CONFLICT DO NOTHING")

    def claim(self, wanted: Sequence[SpentId]) -> tuple[int, set[str]]:
        """PostgreSQL only, in one statement: the revision, and the digests that nobody had spent before."""
        # In one order on every replica, so that overlapping batches cannot deadlock. The conflict names no
        # index, because two replicas that insert one row at the same instant can meet in either of the two.
        ordered = sorted(wanted)
        [(revision, claimed)] = self._sql.rows(
            """WITH claimed AS (
                INSERT INTO spent_ids (digest, expires_at)
                SELECT * FROM unnest(string_to_array(?, ' '), CAST(string_to_array(?, ' ') AS BIGINT[]))
                ON CONFLICT DO NOTHING RETURNING digest)
            SELECT value, (SELECT string_agg(digest, ' ') FROM claimed) FROM meta WHERE key = 'revision'""",
            " ".join(each.digest for each in ordered),
            " ".join(str(each.expires_at) for each in ordered),
        )
        return int(revision), set((claimed or "").split())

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

    def delete_page(self, before: int) -> bool:
        """Delete the oldest ids that expired before that epoch. True when there may be more."""
        oldest = (
            "SELECT expires_at, digest FROM spent_ids WHERE expires_at < ?"
            f" ORDER BY expires_at, digest LIMIT {PAGE_ROWS}"
        )
        statement = f"DELETE FROM spent_ids WHERE expires_at < ? AND (expires_at, digest) IN ({oldest})"
        return self._sql.run(statement, before, before) == PAGE_ROWS
