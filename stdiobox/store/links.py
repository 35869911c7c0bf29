"""One-time form links, and the form's rate limit. A link's token is never stored."""

import hashlib
import json
from dataclasses import asdict

from stdiobox import stamps
from stdiobox.store.records import FormLink
from stdiobox.store.sql import Sql, to_json

_SELECT = """SELECT token_hash, profile_id, purpose, expires_at, created_by, pending_public_fields,
    attempts, created_at FROM form_links WHERE consumed_at IS NULL AND expires_at > ?"""

TOKEN_BYTES = 32


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class LinkTable:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql

    def put(self, link: FormLink) -> None:
        """One profile has one link: this one replaces any before it."""
        pending = None if link.pending_public_fields is None else to_json(link.pending_public_fields)
        self.revoke(link.profile_id)
        self._sql.insert("form_links", **asdict(link) | {"pending_public_fields": pending})

    def live(self, token_hash: str) -> FormLink | None:
        """None when unknown, expired or used up."""
        return self._live_with("token_hash", token_hash)

    def live_for(self, profile_id: str) -> FormLink | None:
        return self._live_with("profile_id", profile_id)

    def consume(self, token_hash: str) -> bool:
        """Use the link up. True for exactly one caller."""
        statement = "UPDATE form_links SET consumed_at = ? WHERE token_hash = ? AND consumed_at IS NULL"
        return self._sql.run(statement, stamps.now(), token_hash) > 0

    def count_attempt(self, token_hash: str) -> int:
        """Returns the rejected attempts so far, this one included."""
        self._sql.run("UPDATE form_links SET attempts = attempts + 1 WHERE token_hash = ?", token_hash)
        return self._sql.value("SELECT attempts FROM form_links WHERE token_hash = ?", token_hash) or 0

    def revoke(self, profile_id: str) -> None:
        self._sql.run("DELETE FROM form_links WHERE profile_id = ?", profile_id)

    def count_by(self, sub: str) -> int:
        """The live links that this subject asked for."""
        return len(self._sql.rows(f"{_SELECT} AND LOWER(created_by) = ?", stamps.now(), sub))

    def revoke_by(self, sub: str) -> None:
        self._sql.run("DELETE FROM form_links WHERE LOWER(created_by) = ?", sub)

    def put_receipt(self, browser: str, body: str, expires_at: str) -> None:
        """What one browser's post of one link came to."""
        key = hash_token(browser)
        self._sql.run("DELETE FROM form_receipts WHERE browser = ? OR expires_at <= ?", key, stamps.now())
        self._sql.insert("form_receipts", browser=key, body=body, expires_at=expires_at)

    def receipt(self, browser: str) -> str | None:
        statement = "SELECT body FROM form_receipts WHERE browser = ? AND expires_at > ?"
        body: str | None = self._sql.value(statement, hash_token(browser), stamps.now())
        return body

    def admit_post(self, now: float, limit: int, window_seconds: float) -> bool:
        """Count a post at epoch `now`, unless all replicas together had `limit` within the window."""
        self._sql.run("DELETE FROM form_posts WHERE at_ms <= ?", int((now - window_seconds) * 1000))
        if self._sql.value("SELECT COUNT(*) FROM form_posts") >= limit:
            return False
        self._sql.insert("form_posts", at_ms=int(now * 1000))
        return True

    def _live_with(self, column: str, value: str) -> FormLink | None:
        row = self._sql.row(f"{_SELECT} AND {column} = ?", stamps.now(), value)
        if row is None:
            return None
        token_hash, profile_id, purpose, expires_at, created_by, pending, attempts, created_at = row
        return FormLink(
            token_hash=token_hash,
            profile_id=profile_id,
            purpose=purpose,
            expires_at=expires_at,
            created_by=created_by,
            pending_public_fields=None if pending is None else json.loads(pending),
            attempts=attempts,
            created_at=created_at,
        )
