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
