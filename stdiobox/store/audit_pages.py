"""Reading the whole audit while the box writes it."""

import time
from collections.abc import Iterator, Sequence

from stdiobox import stamps
from stdiobox.store.audit import AuditFilter, StoredRow
from stdiobox.store.sql import unavailable
from stdiobox.store.store import Store

FOLLOW_SECONDS = 0.5
SETTLE_SECONDS = 90
SETTLE_POLL_SECONDS = 0.02

Pages = Iterator[Sequence[StoredRow]]


def by_time(store: Store, wanted: AuditFilter) -> Pages:
    """A transaction each: a slow reader of the output must not pin the database's log."""
    after, began = None, stamps.now()
    while True:
        with store.read() as tx:
            page = tx.audit.page(wanted, after)
        if not page:
            return
        yield page
        # Or a busy box and a slow reader would keep the listing going for ever.
        if page[0]["at"] > began:
            return
        after = page[-1]


def by_id(store: Store, wanted: AuditFilter, after: int, follow: bool) -> Pages:
    """No row is passed while one with a lower id may still be committed, so any id is safe to resume from."""
    while True:
        settled = _settled_id(store)
        while after < settled:
            with store.read() as tx:
                page = tx.audit.page_by_id(wanted, after, settled)
            after = page[-1]["id"] if page else settled
            if page:
                yield page
        if not follow:
            return
        time.sleep(FOLLOW_SECONDS)


def _settled_id(store: Store) -> int:
    with store.read() as tx:
        last, writers = tx.audit.last_id(), tx.audit.writers()
    deadline = time.monotonic() + SETTLE_SECONDS
    while writers:
        if time.monotonic() > deadline:
            raise unavailable(f"a writer of the audit has not committed in {SETTLE_SECONDS} s", "Try again.")
        time.sleep(SETTLE_POLL_SECONDS)
        with store.read() as tx:
            writers &= tx.audit.writers()
    return last
