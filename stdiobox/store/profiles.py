"""Profiles, without their secret fields."""

import json
from collections.abc import Iterable

from stdiobox.store.grants import OF_PRESENT_SECRETS
from stdiobox.store.keys import Keys
from stdiobox.store.meta import Meta
from stdiobox.store.records import LastCheck, Profile, ProfileState
from stdiobox.store.sql import Row, Sql, to_json

WITH_SECRETS = "profiles p LEFT JOIN profile_secrets s ON s.profile_id = p.id AND s.version = p.version"
# Derived, never stored: the right key brings the profile back. The parameter is the current key's id.
_STATE = f"""CASE WHEN (p.version > 0 AND COALESCE(s.key_id, '') <> ?)
    OR EXISTS (SELECT 1 FROM oauth_grants g WHERE {OF_PRESENT_SECRETS} AND g.ended_at IS NOT NULL)
    THEN 'needs_reentry' ELSE p.state END"""
_SELECT = f"""SELECT p.provider, p.name, p.variant, p.description, {_STATE}, p.public_fields, p.version,
    p.created_at, p.created_by, p.rotated_at, p.rotated_by, p.managed_by,
    p.last_check_at, p.last_check_ok, p.last_check_identity, o.owner
    FROM {WITH_SECRETS} LEFT JOIN profile_owners o ON o.profile_id = p.id"""


class ProfileTable:
    def __init__(self, sql: Sql, keys: Keys, meta: Meta) -> None:
        self._sql = sql
        self._keys = keys
        self._meta = meta

    def get(self, profile_id: str) -> Profile | None:
        row = self._sql.row(f"{_SELECT} WHERE p.id = ?", self._keys.id, profile_id)
        return _profile(row) if row else None

    def all(self, provider: str | None = None) -> list[Profile]:
        """By id."""
        statement = f"{_SELECT} WHERE p.provider = COALESCE(?, p.provider) ORDER BY p.id"
        return [_profile(row) for row in self._sql.rows(statement, self._keys.id, provider)]

    def owned_by(self, sub: str) -> list[Profile]:
        """With every provider, and in any letter case."""
        statement = f"{_SELECT} WHERE LOWER(o.owner) = LOWER(?) ORDER BY p.id"
        return [_profile(row) for row in self._sql.rows(statement, self._keys.id, sub)]

    def with_identity(self, provider: str, identity: str) -> set[str]:
        """The ids of those whose last check named this account at the vendor."""
        statement = "SELECT id FROM profiles WHERE provider = ? AND last_check_identity = ?"
        return {profile_id for (profile_id,) in self._sql.rows(statement, provider, identity)}

    def providers(self) -> list[str]:
        return [name for (name,) in self._sql.rows("SELECT DISTINCT provider FROM profiles ORDER BY 1")]

    def last_calls(self, profile_ids: Iterable[str]) -> dict[str, str | None]:
        """When each last served a call, as far as the audit goes back."""
        last = "SELECT at FROM audit WHERE profile_id = p.id AND event = 'call' ORDER BY at DESC LIMIT 1"
        is_wanted, wanted = self._sql.among(profile_ids)
        return dict(self._sql.rows(f"SELECT p.id, ({last}) FROM profiles p WHERE p.id {is_wanted}", wanted))

    def count_by_state(self, provider: str) -> dict[str, int]:
        """A name with a dot is the box's own, and no account."""
        states = f"SELECT {_STATE} AS state FROM {WITH_SECRETS} WHERE p.provider = ? AND p.name NOT LIKE ?"
        statement = f"SELECT state, COUNT(*) FROM ({states}) AS states GROUP BY state"
        return dict(self._sql.rows(statement, self._keys.id, provider, "%.%"))

    def states(self, profile_ids: Iterable[str] | None = None) -> dict[str, ProfileState]:
        statement = f"SELECT p.id, {_STATE} FROM {WITH_SECRETS}"
        if profile_ids is None:
            rows = self._sql.rows(statement, self._keys.id)
        else:
            is_wanted, wanted = self._sql.among(profile_ids)
            rows = self._sql.rows(f"{statement} WHERE p.id {is_wanted}", self._keys.id, wanted)
        return {profile_id: ProfileState(state) for profile_id, state in rows}

    def add(self, profile: Profile) -> None:
        """At version 0, whatever `profile` says: only saving secrets raises it."""
        self._sql.insert(
            "profiles",
            id=profile.id,
            provider=profile.provider,
            name=profile.name,
            state=ProfileState.AWAITING_SECRETS.value,
            version=0,
            created_at=profile.created_at,
            created_by=profile.created_by,
            **_changeable(profile),
        )
        # An older release deletes a profile without its owner.
        self._sql.run("DELETE FROM profile_owners WHERE profile_id = ?", profile.id)
        if profile.owner is not None:
            self._sql.insert("profile_owners", profile_id=profile.id, owner=profile.owner)
        self._meta.raise_revision()

    def update(self, profile: Profile) -> None:
        """Write everything but the version and the creation.

        A running child is replaced only when secrets are saved, so save them too after changing fields.
        """
        columns = _changeable(profile)
        if profile.state is not ProfileState.NEEDS_REENTRY:
            columns["state"] = profile.state.value
        assignments = ", ".join(f"{name} = ?" for name in columns)
        self._sql.run(f"UPDATE profiles SET {assignments} WHERE id = ?", *columns.values(), profile.id)
        self._meta.raise_revision()

    def delete(self, profile_id: str) -> bool:
        """With its secrets, links and held login. Its bindings must be gone already."""
        # Spelled out, because a store that another box created may lack the cascades.
        for table in ("held_logins", "oauth_grants", "form_links", "profile_owners", "profile_secrets"):
            self._sql.run(f"DELETE FROM {table} WHERE profile_id = ?", profile_id)
        deleted = self._sql.run("DELETE FROM profiles WHERE id = ?", profile_id) > 0
        if deleted:
            self._meta.raise_revision()
        return deleted


def _changeable(profile: Profile) -> dict[str, object]:
    check = profile.last_check
    return {
        "variant": profile.variant,
        "description": profile.description,
        "public_fields": to_json(profile.public_fields),
        "rotated_at": profile.rotated_at,
        "rotated_by": profile.rotated_by,
        "last_check_at": check.at,
        "last_check_ok": None if check.ok is None else int(check.ok),
        "last_check_identity": check.identity,
        "managed_by": profile.managed_by,
    }


def _profile(row: Row) -> Profile:
    provider, name, variant, description, state, public_fields, version, *history = row
    created_at, created_by, rotated_at, rotated_by, managed_by, checked_at, ok, identity, owner = history
    return Profile(
        provider=provider,
        name=name,
        variant=variant,
        description=description,
        state=ProfileState(state),
        public_fields=json.loads(public_fields),
        version=version,
        created_at=created_at,
        created_by=created_by,
        rotated_at=rotated_at,
        rotated_by=rotated_by,
        managed_by=managed_by,
        owner=owner,
        last_check=LastCheck(checked_at, None if ok is None else bool(ok), identity),
    )
