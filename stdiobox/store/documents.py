"""Texts that administrators keep in the store: tool snapshots and desired sets."""

import hashlib
from dataclasses import asdict

from stdiobox import stamps
from stdiobox.store.records import DesiredSet, ToolSnapshot
from stdiobox.store.sql import Sql

SNAPSHOTS_KEPT = 5
DESIRED_VERSIONS_LISTED = 20
LARGEST_INTEGER = 2**63 - 1


class SnapshotTable:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql

    def all(self, provider: str | None = None) -> list[ToolSnapshot]:
        """Newest first."""
        rows = self._sql.rows(
            "SELECT id, sha256, taken_at, profile, variant, subject, body FROM tool_snapshots"
        )
        found = [ToolSnapshot(str(row[0]), *row[1:]) for row in rows]
        found = [each for each in found if provider in (None, each.profile.partition("/")[0])]
        return sorted(found, key=lambda each: (each.taken_at, len(each.id), each.id), reverse=True)

    def get(self, snapshot_id: str, provider: str | None = None) -> ToolSnapshot | None:
        return next((each for each in self.all(provider) if each.id == snapshot_id), None)

    def add(self, *, sha256: str, taken_at: str, profile: str, variant: str, subject: str, body: str) -> str:
        """Keeps the newest five of each provider. Returns the new one's id."""
        older = self.all(profile.partition("/")[0])
        snapshot_id = str(1 + max((int(each.id) for each in self.all() if each.id.isdecimal()), default=0))
        added = ToolSnapshot(snapshot_id, sha256, taken_at, profile, variant, subject, body)
        self._sql.insert("tool_snapshots", **asdict(added))
        for surplus in older[SNAPSHOTS_KEPT - 1 :]:
            self._sql.run("DELETE FROM tool_snapshots WHERE id = ?", surplus.id)
        return snapshot_id


class DesiredSetTable:
    _SELECT = "SELECT version, body, sha256, created_at, created_by, restored_from FROM desired_sets"

    def __init__(self, sql: Sql) -> None:
        self._sql = sql

    def recent(self, provider: str, limit: int = DESIRED_VERSIONS_LISTED) -> list[DesiredSet]:
        """Newest first."""
        statement = f"{self._SELECT} WHERE provider = ? ORDER BY version DESC LIMIT ?"
        return [DesiredSet(*row) for row in self._sql.rows(statement, provider, limit)]

    def latest(self, provider: str) -> DesiredSet | None:
        return next(iter(self.recent(provider, limit=1)), None)

    def get(self, provider: str, version: int) -> DesiredSet | None:
        if not 0 < version <= LARGEST_INTEGER:
            return None
        row = self._sql.row(f"{self._SELECT} WHERE provider = ? AND version = ?", provider, version)
        return DesiredSet(*row) if row else None

    def add(self, provider: str, body: str, by: str, restored_from: int | None = None) -> DesiredSet:
        version = 1 + (self._sql.value("SELECT MAX(version) FROM desired_sets") or 0)
        sha256 = hashlib.sha256(body.encode(errors="replace")).hexdigest()
        added = DesiredSet(version, body, sha256, stamps.now(), by, restored_from)
        self._sql.insert("desired_sets", provider=provider, **asdict(added))
        return added
