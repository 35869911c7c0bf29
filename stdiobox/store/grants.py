"""OAuth grants, sealed, and the lease that lets one process at a time refresh each."""

import secrets
from dataclasses import dataclass, field

from stdiobox import stamps
from stdiobox.store.keys import Keys, Sealed
from stdiobox.store.sql import Sql

# A box that knows no grants may replace a profile's secrets. The grant then belongs to none.
OF_PRESENT_SECRETS = "g.profile_id = p.id AND g.version = p.version"


@dataclass(frozen=True)
class StoredGrant:
    profile_id: str
    # Names one sign-in, through all its refreshes.
    id: str
    # Counts the times that its body was replaced.
    serial: int
    # Changes as long as its holder lives. None when nobody is refreshing.
    lease: str | None
    body: bytes = field(repr=False)


class GrantTable:
    """A refresh raises no revision and leaves the edition alone, so that no child is replaced."""

    def __init__(self, sql: Sql, keys: Keys) -> None:
        self._sql = sql
        self._keys = keys

    def load(self, profile_id: str) -> StoredGrant | None:
        row = self._sql.row(
            "SELECT g.id, g.serial, g.lease, g.nonce, g.ciphertext, g.key_id FROM oauth_grants g"
            f" JOIN profiles p ON {OF_PRESENT_SECRETS} WHERE p.id = ?",
            profile_id,
        )
        body = self._keys.open(Sealed(*row[3:]), _place(profile_id, row[0])) if row else None
        return StoredGrant(profile_id, row[0], row[1], row[2], body) if row and body else None

    def save(self, profile_id: str, body: bytes, *, ended: bool = False) -> None:
        """A new sign-in, for the secrets that the profile has now."""
        grant_id = secrets.token_hex(16)
        self.delete(profile_id)
        self._sql.insert(
            "oauth_grants",
            profile_id=profile_id,
            id=grant_id,
            version=self._sql.value("SELECT version FROM profiles WHERE id = ?", profile_id),
            serial=0,
            ended_at=stamps.now() if ended else None,
            **self._keys.seal(body, _place(profile_id, grant_id)).columns(),
        )

    def lease(self, profile_id: str, value: str | None) -> None:
        self._sql.run("UPDATE oauth_grants SET lease = ? WHERE profile_id = ?", value, profile_id)

    def replace(self, stored: StoredGrant, body: bytes, *, ended: bool = False) -> bool:
        """End the lease with a new body. False when the row has moved on.

        An ending keeps the serial: a refresh that succeeded and is stored late is the better news.
        """
        sealed = self._keys.seal(body, _place(stored.profile_id, stored.id))
        changed = self._sql.run(
            "UPDATE oauth_grants SET nonce = ?, ciphertext = ?, key_id = ?, serial = ?, ended_at = ?,"
            " lease = NULL WHERE profile_id = ? AND id = ? AND serial = ?",
            *sealed.columns().values(),
            stored.serial + (not ended),
            stamps.now() if ended else None,
            stored.profile_id,
            stored.id,
            stored.serial,
        )
        return changed > 0

    def carry_over(self, profile_id: str, version: int) -> None:
        """To the next version of secrets that did not change."""
        statement = "UPDATE oauth_grants SET version = ? WHERE profile_id = ? AND version = ?"
        self._sql.run(statement, version, profile_id, version - 1)

    def delete(self, profile_id: str) -> None:
        self._sql.run("DELETE FROM oauth_grants WHERE profile_id = ?", profile_id)

    def learned(self, topic: str) -> str:
        """What a vendor has said that holds for all its grants."""
        return self._sql.value("SELECT value FROM meta WHERE key = ?", f"oauth {topic}") or ""

    def learn(self, topic: str, value: str) -> None:
        self._sql.run("DELETE FROM meta WHERE key = ?", f"oauth {topic}")
        self._sql.insert("meta", key=f"oauth {topic}", value=value)

    def rekey(self, old: Keys) -> None:
        select = "SELECT profile_id, id, nonce, ciphertext, key_id FROM oauth_grants WHERE key_id <> ?"
        for profile_id, grant_id, *sealed in self._sql.rows(select, self._keys.id):
            if body := old.open(Sealed(*sealed), place := _place(profile_id, grant_id)):
                self._sql.run(
                    "UPDATE oauth_grants SET nonce = ?, ciphertext = ?, key_id = ? WHERE profile_id = ?",
                    *self._keys.seal(body, place).columns().values(),
                    profile_id,
                )


def _place(profile_id: str, grant_id: str) -> str:
    return f"{profile_id}|grant|{grant_id}"
