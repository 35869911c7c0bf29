"""The sealed rows: a profile's secret fields, and the login that a held CLI made with them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stdiobox import stamps
from stdiobox.secret import Secret
from stdiobox.store.grants import GrantTable
from stdiobox.store.keys import Keys, Sealed
from stdiobox.store.meta import Meta
from stdiobox.store.profiles import WITH_SECRETS
from stdiobox.store.records import Unsealed
from stdiobox.store.sql import Sql, to_json


@dataclass(frozen=True)
class Rekeyed:
    rekeyed: int
    already_current: int
    unreadable: int


class SecretTable:
    def __init__(self, sql: Sql, keys: Keys, meta: Meta) -> None:
        self._sql = sql
        self._keys = keys
        self._meta = meta
        self._grants = GrantTable(sql, keys)

    def open(self, profile_id: str) -> Unsealed | None:
        """None when there are none yet, or this key cannot open them."""
        row = self._sql.row(
            f"SELECT s.version, s.nonce, s.ciphertext, s.key_id FROM {WITH_SECRETS}"
            " WHERE p.id = ? AND s.version IS NOT NULL",
            profile_id,
        )
        if row is None:
            return None
        sealed = Sealed(*row[1:])
        plaintext = self._keys.open(sealed, _place(profile_id, row[0]))
        if plaintext is None:
            return None
        values = {name: Secret(value) for name, value in json.loads(plaintext).items()}
        return Unsealed(values, sealed.nonce.hex())

    def editions(self, profile_ids: Iterable[str]) -> dict[str, str]:
        """Of those profiles whose secrets are sealed with this key."""
        is_wanted, wanted = self._sql.among(profile_ids)
        statement = f"SELECT p.id, s.nonce FROM {WITH_SECRETS} WHERE s.key_id = ? AND p.id {is_wanted}"
        return {profile: nonce.hex() for profile, nonce in self._sql.rows(statement, self._keys.id, wanted)}

    def save(self, profile_id: str, values: Mapping[str, Secret]) -> int:
        """Seal `values` as an existing profile's next version, which is returned. It becomes ready."""
        version: int = self._sql.value("SELECT version FROM profiles WHERE id = ?", profile_id) + 1
        plaintext = to_json({name: value.reveal() for name, value in values.items()}).encode()
        sealed = self._keys.seal(plaintext, _place(profile_id, version))
        # An OAuth account's secrets hold its first access token, and are saved again with other changes.
        if self._grants.load(profile_id) and (before := self.open(profile_id)) and before.values == values:
            self._grants.carry_over(profile_id, version)
        else:
            self._grants.delete(profile_id)
        self._sql.run("DELETE FROM held_logins WHERE profile_id = ?", profile_id)
        self._sql.run("DELETE FROM profile_secrets WHERE profile_id = ?", profile_id)
        self._sql.insert(
            "profile_secrets",
            profile_id=profile_id,
            version=version,
            created_at=stamps.now(),
            **sealed.columns(),
        )
        self._sql.run("UPDATE profiles SET version = ?, state = 'ready' WHERE id = ?", version, profile_id)
        self._meta.adopt_key()
        self._meta.raise_revision()
        return version

    def rekey(self, old_key: Secret) -> Rekeyed:
        """Seal with the current key whatever `old_key` opens. Versions stay as they are."""
        old = Keys(old_key, self._keys.salt)
        rows = self._sql.rows("SELECT profile_id, version, nonce, ciphertext, key_id FROM profile_secrets")
        foreign = [row for row in rows if row[-1] != self._keys.id]
        rekeyed = sum(self._reseal(old, row[0], row[1], Sealed(*row[2:])) for row in foreign)
        self._grants.rekey(old)
        if rekeyed or not foreign:
            self._meta.adopt_key()
        return Rekeyed(rekeyed, already_current=len(rows) - len(foreign), unreadable=len(foreign) - rekeyed)

    def _reseal(self, old: Keys, profile_id: str, version: int, sealed: Sealed) -> bool:
        plaintext = old.open(sealed, _place(profile_id, version))
        if plaintext is None:
            return False
        login = LoginTable(self._sql, old).load(profile_id, sealed.nonce.hex())
        fresh = self._keys.seal(plaintext, _place(profile_id, version))
        self._sql.run(
            "UPDATE profile_secrets SET nonce = ?, ciphertext = ?, key_id = ?"
            " WHERE profile_id = ? AND version = ?",
            *fresh.columns().values(),
            profile_id,
            version,
        )
        if login is not None:
            LoginTable(self._sql, self._keys).save(profile_id, fresh.nonce.hex(), login)
        self._meta.raise_revision()
        return True


class LoginTable:
    """A login belongs to one edition of a profile's secrets, and goes when they are replaced or deleted."""

    def __init__(self, sql: Sql, keys: Keys) -> None:
        self._sql = sql
        self._keys = keys

    def load(self, profile_id: str, edition: str) -> bytes | None:
        row = self._sql.row(
            "SELECT nonce, ciphertext, key_id FROM held_logins WHERE profile_id = ? AND edition = ?",
            profile_id,
            edition,
        )
        return self._keys.open(Sealed(*row), _login_place(profile_id, edition)) if row else None

    def save(self, profile_id: str, edition: str, state: bytes) -> bool:
        """False, with nothing written, when a draining child reports a login for secrets that are gone."""
        nonces = self._sql.rows("SELECT nonce FROM profile_secrets WHERE profile_id = ?", profile_id)
        if edition not in (nonce.hex() for (nonce,) in nonces):
            return False
        sealed = self._keys.seal(state, _login_place(profile_id, edition))
        self.delete(profile_id)
        self._sql.insert(
            "held_logins", profile_id=profile_id, edition=edition, saved_at=stamps.now(), **sealed.columns()
        )
        return True

    def delete(self, profile_id: str) -> None:
        self._sql.run("DELETE FROM held_logins WHERE profile_id = ?", profile_id)


def _place(profile_id: str, version: int) -> str:
    return f"{profile_id}|{version}"


def _login_place(profile_id: str, edition: str) -> str:
    return f"{profile_id}|login|{edition}"
