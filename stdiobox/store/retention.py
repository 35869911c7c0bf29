"""Deleting what has been kept long enough, a page at a time so that other writers get their turn."""

import time
from collections.abc import Callable

import trio

from stdiobox import logs, stamps
from stdiobox.refusals import Refusal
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
    def delete_page(tx: Transaction) -> bool:
        return tx.audit.delete_page(stamps.stamp(time.time() - days * SECONDS_A_DAY))

    await _repeat(store, AUDIT_EVERY_SECONDS, delete_page)


async def expire_spent_ids(store: Store) -> None:
    def delete_page(tx: Transaction) -> bool:
        return tx.spent.delete_page(int(time.time()) - CLOCK_MARGIN_SECONDS)

    await _repeat(store, SPENT_EVERY_SECONDS, delete_page)


async def _repeat(store: Store, every_seconds: float, delete_page: Callable[[Transaction], bool]) -> None:
    def one_page() -> bool:
        # `write`, not `append`: replicas that delete the same rows at once could deadlock.
        with store.write() as tx:
            return delete_page(tx)

    while True:
        try:
            while await store.run(one_page):
                await trio.sleep(PAUSE_SECONDS)
        except Refusal as fault:
            log.warning("retention_failed", message=fault.message)
        await trio.sleep(every_seconds)
