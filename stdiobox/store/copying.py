"""Copying a whole store, row for row, between databases of either kind."""

import hashlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from stdiobox.refusals import invalid
from stdiobox.secret import Secret
from stdiobox.store import audit
from stdiobox.store.records import AuditRow
from stdiobox.store.sql import Row, Sql, marks, storable, unavailable
from stdiobox.store.sqlite import Sqlite, whole_file
from stdiobox.store.status import live_replicas
from stdiobox.store.store import Store, open_sqlite

PAGE_ROWS = 2000

_INTEGERS = {"version", "last_check_ok", "position", "attempts", "restored_from"}
_BLOBS = {"nonce", "ciphertext"}


@dataclass(frozen=True)
class Table:
    name: str
    key: tuple[str, ...]
    columns: Mapping[str, type]
    condition: str = "true"


def _table(name: str, key: str, rest: str, *, integers: str = "", condition: str = "true") -> Table:
    def kind(column: str) -> type:
        return int if column in _INTEGERS or column == integers else bytes if column in _BLOBS else str

    columns = {column: kind(column) for column in f"{key} {rest}".split()}
    return Table(name, tuple(key.split()), columns, condition)


def tables(now: int) -> list[Table]:
    """Parents first. Left out: what running boxes say about themselves, and unfinished connections."""
    return [
        _table("meta", "key", "value"),
        _table(
            "profiles",
            "id",
            "provider name variant description state public_fields version created_at created_by"
            " rotated_at rotated_by last_check_at last_check_ok last_check_identity managed_by",
        ),
        _table("profile_owners", "profile_id", "owner"),
        _table("profile_secrets", "profile_id version", "nonce ciphertext key_id created_at"),
        _table("held_logins", "profile_id", "edition nonce ciphertext key_id saved_at"),
        _table(
            "oauth_grants",
            "profile_id",
            "version id serial lease ended_at nonce ciphertext key_id",
            integers="serial",
        ),
        _table("bindings", "provider subject", "profile_id position created_at created_by"),
        _table(
            "form_links",
            "token_hash",
            "profile_id purpose pending_public_fields expires_at consumed_at attempts created_by created_at",
        ),
        _table("blocked_subjects", "subject", "created_at created_by"),
        _table("tool_snapshots", "id", "sha256 taken_at profile variant subject body"),
        _table("desired_sets", "version", "provider body sha256 created_at created_by restored_from"),
        Table("audit", ("id",), audit.COLUMNS),
        _table("spent_ids", "expires_at digest", "", integers="expires_at", condition=f"expires_at >= {now}"),
    ]


@dataclass
class Fingerprint:
    """Of a set of rows, in whatever order they are read."""

    rows: int = 0
    digest: int = 0

    def add(self, page: list[Row]) -> None:
        self.rows += len(page)
        self.digest += sum(int.from_bytes(hashlib.sha256(ascii(row).encode()).digest()) for row in page)


def copy_store(source: Store, target: Store, *notes: AuditRow) -> dict[str, int]:
    """Fill an empty `target` from one view of `source`, and read it back. Returns the rows of each table.

    All or nothing. `target` takes over the source's salt, so it must be opened anew afterwards.
    """
    if live_replicas(target):
        raise invalid("A box is running on the target database.", "Stop it, then copy.")
    wanted = tables(int(time.time()))
    with source.read() as reading, target.write() as writing:
        _require_empty(writing.sql, wanted)
        writing.sql.run("DELETE FROM meta")
        counts = {table.name: _copy_table(table, reading.sql, writing.sql) for table in wanted}
        for statement in writing.sql.dialect.after_copy:
            writing.sql.run(statement)
        writing.audit.add(*notes)
    return counts


def back_up(store: Store, destination: Path, store_key: Secret) -> None:
    """Write a SQLite store that a box can run on, whichever database `store` is in."""
    if isinstance(store.database, Sqlite):
        store.database.back_up(destination)
    else:
        with whole_file(destination) as draft, open_sqlite(draft, store_key) as copy:
            copy_store(store, copy)


def _require_empty(sql: Sql, wanted: list[Table]) -> None:
    for table in wanted:
        if table.name != "meta" and sql.row(f"SELECT 1 FROM {table.name} LIMIT 1"):
            raise invalid(
                f"The target database already holds a store, with rows in {table.name}. Nothing was copied.",
                "Copy into an empty database. To merge accounts, use `store export` and `store import`.",
            )


def _copy_table(table: Table, source: Sql, target: Sql) -> int:
    written, read_back = Fingerprint(), Fingerprint()
    for page in _pages(table, source):
        written.add(page)
        if bytes in table.columns.values():
            statement = (
                f"INSERT INTO {table.name} ({', '.join(table.columns)}) VALUES ({marks(table.columns)})"
            )
            for row in page:
                target.run(statement, *row)
        else:
            target.append(table.name, table.columns, page)
    for page in _pages(table, target):
        read_back.add(page)
    if read_back != written:
        raise unavailable(
            f"the copy of {table.name} does not read back as it was written, so nothing was copied",
            "Check that the target database has the encoding UTF8 and no triggers on these tables.",
        )
    return written.rows


def _pages(table: Table, sql: Sql) -> Iterator[list[Row]]:
    key = ", ".join(table.key)
    select = f"SELECT {', '.join(table.columns)} FROM {table.name} WHERE {table.condition}"
    order = f"ORDER BY {key} LIMIT {PAGE_ROWS}"
    kinds = list(table.columns.values())
    page = sql.rows(f"{select} {order}")
    while page:
        # SQLite lets a column hold any type, and PostgreSQL does not.
        yield [
            tuple(
                None if cell is None else storable(kind(cell)) for kind, cell in zip(kinds, row, strict=True)
            )
            for row in page
        ]
        page = sql.rows(f"{select} AND ({key}) > ({marks(table.key)}) {order}", *page[-1][: len(table.key)])
