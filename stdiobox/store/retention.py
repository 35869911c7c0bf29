"""Deleting what has been kept long enough, a page at a time so that other writers get their turn.

It takes the write lock, since replicas that delete the same rows at once could deadlock.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import trio

from stdiobox import logs, stamps
from stdiobox.refusals import Refusal
from stdiobox.store import audit
from stdiobox.store.clock import SteadyClock
from stdiobox.store.replay import USUAL_MEMORY_SECONDS
from stdiobox.store.store import Store, Transaction

AUDIT_EVERY_SECONDS = 3600
SPENT_EVERY_SECONDS = 60
# Longer than a writer that waits for SQLite's lock sleeps between its tries.
PAUSE_SECONDS = 0.2
SECONDS_A_DAY = 86400
# A replica whose clock is ahead must not delete an id that another would still accept.
CLOCK_MARGIN_SECONDS = 60

log = logs.get("store")


async def expire_audit(store: Store, days: int) -> None:
    """A wrong clock must not cost the whole audit, so an hour takes the oldest day's rows at most."""
    while True:
        with _logging_faults():
            if before := await store.writing(partial(_begin_sweep, days)):
                await _sweep_audit(store, before, days)
        await trio.sleep(AUDIT_EVERY_SECONDS)


async def expire_spent_ids(store: Store) -> None:
    def delete_page(before: int, tx: Transaction) -> bool:
        return tx.spent.delete_page(before)

    clock = SteadyClock()
    # The clock may have been ahead at the start, and only time can tell.
    await trio.sleep(USUAL_MEMORY_SECONDS)
    while True:
        with _logging_faults():
            page = partial(delete_page, int(clock.now()) - CLOCK_MARGIN_SECONDS)
            while await store.writing(page):
                await trio.sleep(PAUSE_SECONDS)
        await trio.sleep(SPENT_EVERY_SECONDS)


def _begin_sweep(days: int, tx: Transaction) -> str | None:
    """The time before which rows go now. The store knows the last sweep, of any replica or earlier run."""
    now = int(time.time())
    due, oldest = stamps.stamp(now - days * SECONDS_A_DAY), tx.sql.value("SELECT MIN(at) FROM audit")
    last = tx.sql.value("SELECT MAX(at_seconds) FROM audit_sweeps")
    if oldest is None or oldest >= due or (last is not None and abs(now - last) < AUDIT_EVERY_SECONDS):
        return None
    tx.sql.run("DELETE FROM audit_sweeps")
    tx.sql.insert("audit_sweeps", at_seconds=now)
    try:
        return min(due, stamps.stamp(stamps.epoch(oldest) + SECONDS_A_DAY))
    except ValueError:
        # No time that a box wrote: only the rows with this very text go.
        return f"{oldest}!"


async def _sweep_audit(store: Store, before: str, days: int) -> None:
    rows = 0
    try:
        while deleted := await store.writing(lambda tx: tx.audit.delete_page(before)):
            rows += deleted
            if deleted < audit.PAGE_ROWS:
                break
            await trio.sleep(PAUSE_SECONDS)
    finally:
        log.info("audit_rows_deleted", rows=rows, before=before, retention_days=days)


@contextmanager
def _logging_faults() -> Iterator[None]:
    try:
        yield
    except Refusal as fault:
        log.warning("retention_failed", message=fault.message)
