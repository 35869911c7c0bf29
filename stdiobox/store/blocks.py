"""The subjects that were offboarded. A block holds for every provider in the store."""

from stdiobox import stamps
from stdiobox.refusals import Refusal
from stdiobox.store.meta import Meta
from stdiobox.store.sql import Sql


class BlockTable:
    """A subject is written as in a binding: `user:` and lower case."""

    def __init__(self, sql: Sql, meta: Meta) -> None:
        self._sql = sql
        self._meta = meta

    def has(self, subject: str) -> bool:
        return self._sql.row("SELECT 1 FROM blocked_subjects WHERE subject = ?", subject) is not None

    def all(self) -> list[str]:
        return [subject for (subject,) in self._sql.rows("SELECT subject FROM blocked_subjects ORDER BY 1")]

    def add(self, subject: str, by: str) -> None:
        self._sql.insert("blocked_subjects", subject=subject, created_at=stamps.now(), created_by=by)
        self._meta.raise_revision()

    def delete(self, subject: str) -> bool:
        if deleted := self._sql.run("DELETE FROM blocked_subjects WHERE subject = ?", subject) > 0:
            self._meta.raise_revision()
        return deleted


def blocked(subject: str) -> Refusal:
    return Refusal(
        "subject_blocked",
        f"{subject} was offboarded, and can use nothing in this box.",
        "If that is a mistake, an operator lifts the block with credsctl offboard --undo.",
    )
