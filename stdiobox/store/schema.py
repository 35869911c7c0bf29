"""The tables of each format, and the way from any older format to the present one."""

import os

from stdiobox import stamps
from stdiobox.refusals import Refusal
from stdiobox.secret import Secret
from stdiobox.store.keys import SALT_BYTES, Keys
from stdiobox.store.sql import Database, Sql, unavailable

FORMAT = 4

# A name in braces is a type that the dialect spells.
FORMAT_1 = [
    "CREATE TABLE meta (key {text} PRIMARY KEY, value {text} NOT NULL)",
    """CREATE TABLE profiles (
        id {text} PRIMARY KEY, provider {text} NOT NULL, name {text} NOT NULL, variant {text} NOT NULL,
        description {text}, state {text} NOT NULL, public_fields {text} NOT NULL,
        version BIGINT NOT NULL, created_at {text} NOT NULL, created_by {text} NOT NULL,
        rotated_at {text}, rotated_by {text},
        last_check_at {text}, last_check_ok BIGINT, last_check_identity {text})""",
    """CREATE TABLE profile_secrets (
        profile_id {text} NOT NULL REFERENCES profiles (id) ON DELETE CASCADE, version BIGINT NOT NULL,
        nonce {blob} NOT NULL, ciphertext {blob} NOT NULL, key_id {text} NOT NULL,
        created_at {text} NOT NULL, PRIMARY KEY (profile_id, version))""",
    """CREATE TABLE bindings (
        provider {text} NOT NULL, subject {text} NOT NULL,
        profile_id {text} NOT NULL REFERENCES profiles (id), position BIGINT,
        created_at {text} NOT NULL, created_by {text} NOT NULL,
        PRIMARY KEY (provider, subject), UNIQUE (provider, position))""",
    """CREATE TABLE form_links (
        token_hash {text} PRIMARY KEY,
        profile_id {text} NOT NULL REFERENCES profiles (id) ON DELETE CASCADE,
        purpose {text} NOT NULL, pending_public_fields {text}, expires_at {text} NOT NULL,
        consumed_at {text}, attempts BIGINT NOT NULL DEFAULT 0,
        created_by {text} NOT NULL, created_at {text} NOT NULL)""",
    """CREATE TABLE audit (
        id {serial}, at {text} NOT NULL, event {text} NOT NULL, sub {text}, jti {text}, tool {text},
        profile_id {text}, tier {text}, outcome {text} NOT NULL, code {text}, duration_ms BIGINT,
        detail {text})""",
    "CREATE TABLE status (body {text} NOT NULL)",
]

# What later formats added, by name. Each is made where it is missing, so an upgrade that another box left
# half done is completed too.
LATER_FORMATS = {
    # Format 2
    "tool_snapshots": """CREATE TABLE tool_snapshots (
        id {text} PRIMARY KEY, sha256 {text} NOT NULL, taken_at {text} NOT NULL, profile {text} NOT NULL,
        variant {text} NOT NULL, subject {text} NOT NULL, body {text} NOT NULL)""",
    # Format 3
    "profiles.managed_by": "ALTER TABLE profiles ADD COLUMN managed_by {text}",
    # Format 4
    "desired_sets": """CREATE TABLE desired_sets (
        version BIGINT PRIMARY KEY, provider {text} NOT NULL, body {text} NOT NULL,
        sha256 {text} NOT NULL, created_at {text} NOT NULL, created_by {text} NOT NULL,
        restored_from BIGINT)""",
}

# Ours, beside the format. They do not raise its number, so that an operator can go back to an older box.
ADDITIONS = {
    "spent_ids": "CREATE TABLE spent_ids (digest {text} NOT NULL, expires_at BIGINT NOT NULL, {spent_key}",
    "held_logins": """CREATE TABLE held_logins (
        profile_id {text} PRIMARY KEY, edition {text} NOT NULL,
        nonce {blob} NOT NULL, ciphertext {blob} NOT NULL, key_id {text} NOT NULL,
        saved_at {text} NOT NULL)""",
    # A grant must go when an older release deletes its profile. Its table may lack the key for that.
    "box_profiles_by_id": "CREATE UNIQUE INDEX box_profiles_by_id ON profiles (id)",
    "oauth_grants": """CREATE TABLE oauth_grants (
        profile_id {text} PRIMARY KEY REFERENCES profiles (id) ON DELETE CASCADE, version BIGINT NOT NULL,
        id {text} NOT NULL, serial BIGINT NOT NULL, lease {text}, ended_at {text},
        nonce {blob} NOT NULL, ciphertext {blob} NOT NULL, key_id {text} NOT NULL)""",
    "replicas": "CREATE TABLE replicas (id {text} PRIMARY KEY, at {text} NOT NULL, body {text} NOT NULL)",
    "form_posts": "CREATE TABLE form_posts (at_ms BIGINT NOT NULL)",
    "profile_owners": "CREATE TABLE profile_owners (profile_id {text} PRIMARY KEY, owner {text} NOT NULL)",
    "connect_links": """CREATE TABLE connect_links (
        token_hash {text} PRIMARY KEY, seed {text} NOT NULL, provider {text} NOT NULL, owner {text} NOT NULL,
        variant {text} NOT NULL, expires_at {text} NOT NULL, attempts BIGINT NOT NULL)""",
    "connect_steps": "CREATE TABLE connect_steps (owner {text} NOT NULL, at_ms BIGINT NOT NULL)",
    "sign_ins": """CREATE TABLE sign_ins (
        state_hash {text} PRIMARY KEY, provider {text} NOT NULL, link_hash {text} NOT NULL,
        serial BIGINT NOT NULL, browser {text} NOT NULL, expires_at {text} NOT NULL, used BIGINT NOT NULL,
        nonce {blob} NOT NULL, ciphertext {blob} NOT NULL, key_id {text} NOT NULL)""",
    "waiting_accounts": """CREATE TABLE waiting_accounts (
        provider {text} NOT NULL, owner {text} NOT NULL, profile_id {text} NOT NULL,
        code_hash {text} NOT NULL, identity {text}, expires_at {text} NOT NULL, attempts BIGINT NOT NULL,
        nonce {blob} NOT NULL, ciphertext {blob} NOT NULL, key_id {text} NOT NULL,
        PRIMARY KEY (provider, owner))""",
    "box_connect_links_by_owner": "CREATE INDEX box_connect_links_by_owner ON connect_links (owner)",
    "box_sign_ins_by_link": "CREATE INDEX box_sign_ins_by_link ON sign_ins (link_hash)",
    "blocked_subjects": """CREATE TABLE blocked_subjects (
        subject {text} PRIMARY KEY, created_at {text} NOT NULL, created_by {text} NOT NULL)""",
    "form_receipts": """CREATE TABLE form_receipts (
        browser {text} PRIMARY KEY, body {text} NOT NULL, expires_at {text} NOT NULL)""",
    "audit_sweeps": "CREATE TABLE audit_sweeps (at_seconds BIGINT NOT NULL)",
    "box_audit_by_time": "CREATE INDEX box_audit_by_time ON audit (at, id)",
    "box_audit_by_profile": "CREATE INDEX box_audit_by_profile ON audit (profile_id, at, id)",
    "box_bindings_by_profile": "CREATE INDEX box_bindings_by_profile ON bindings (profile_id, subject)",
    "box_links_by_profile": "CREATE INDEX box_links_by_profile ON form_links (profile_id)",
}


def relations(sql: Sql) -> set[str]:
    return {name for (name,) in sql.rows(sql.dialect.list_relations)}


def read_meta(sql: Sql) -> dict[str, str]:
    """Refuses a store that is newer than this program, or that lacks what every format has."""
    meta = {key: str(value) for key, value in sql.rows("SELECT key, value FROM meta")}
    version = meta.get("schema_version", "")
    if version.isdecimal() and int(version) > FORMAT:
        raise Refusal(
            "store_schema_newer",
            f"The store has format {version}, and this program knows formats up to {FORMAT}. "
            "It was left as it is.",
            "Run the newer stdio-box that wrote it, or restore the copy in the data directory's backup/.",
        )
    if not _is_sound(meta):
        raise unavailable("its meta table is damaged", "Restore the store from a backup.")
    return meta


def found_format(sql: Sql) -> int:
    """0 for an empty database."""
    return int(read_meta(sql)["schema_version"]) if "meta" in relations(sql) else 0


def is_current(sql: Sql) -> bool:
    return found_format(sql) == FORMAT and relations(sql) >= ADDITIONS.keys()


def migrate(sql: Sql, database: Database, store_key: Secret) -> int:
    """Returns the format found. The caller's one write transaction makes it happen once, and whole."""
    found = found_format(sql)
    if 0 < found < FORMAT:
        database.before_migration(found, FORMAT)
    present = relations(sql) if found else set()
    missing = [statement for name, statement in (LATER_FORMATS | ADDITIONS).items() if name not in present]
    for statement in missing if found else FORMAT_1 + missing:
        sql.run(statement.format_map(sql.dialect.types))
    if found == 0:
        _write_first_meta(sql, Keys(store_key, os.urandom(SALT_BYTES)))
    sql.run("UPDATE meta SET value = ? WHERE key = 'schema_version'", str(FORMAT))
    return found


def _write_first_meta(sql: Sql, keys: Keys) -> None:
    sql.insert("meta", key="schema_version", value=str(FORMAT))
    sql.insert("meta", key="store_salt", value=keys.salt.hex())
    sql.insert("meta", key="key_check", value=keys.check)
    sql.insert("meta", key="revision", value="0")
    sql.insert("meta", key="created_at", value=stamps.now())


def _is_sound(meta: dict[str, str]) -> bool:
    try:
        int(meta["revision"])
        return int(meta["schema_version"]) > 0 and bool(
            bytes.fromhex(meta["store_salt"]) and meta["key_check"]
        )
    except (KeyError, ValueError):
        return False
