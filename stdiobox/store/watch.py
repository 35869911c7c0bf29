"""A running box looks at its store every second, so that a restore does not pass unseen."""

import trio

from stdiobox import logs
from stdiobox.refusals import Refusal
from stdiobox.store.sql import Outage, Replaced, unavailable
from stdiobox.store.store import Store

LOOK_EVERY_SECONDS = 1

log = logs.get("store")


class StoreWatch:
    """Each look also refreshes the store's key state."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lane = trio.CapacityLimiter(1)
        self._revision = self._last_row = 0
        self.replaced = False

    def admit(self, revision: int) -> int:
        """Takes every revision that calls go by, in the order in which they were read. Raises Refusal."""
        if self.replaced or revision < self._revision:
            raise not_the_same()
        self._revision = revision
        return revision

    def notice(self, fault: Replaced) -> None:
        if not self.replaced:
            log.error("store_replaced", message=fault.message, hint=fault.hint)
        self.replaced = True

    async def run(self) -> None:
        while True:
            try:
                await self._store.run(self._look, self._revision, lane=self._lane)
                self.replaced = False
            except Replaced as fault:
                self.notice(fault)
            except Refusal as fault:
                log.debug("store_glance_failed", message=fault.message)
            await trio.sleep(LOOK_EVERY_SECONDS)

    def _look(self, known_revision: int) -> None:
        with self._store.read() as tx:
            # A change just after a restore can bring the revision back to the number that it had.
            revision, last_row = tx.revision, tx.sql.value("SELECT MAX(id) FROM audit")
        if revision < known_revision or (last_row is not None and last_row < self._last_row):
            # Caches and children go by the revision, so it must never come to the same number twice.
            with self._store.write() as tx:
                # A call may have gone by a higher one since this look began.
                known_revision = self._revision
                tx.meta.revision = max(tx.revision, known_revision)
                tx.meta.raise_revision()
            log.warning(
                "store_rewound",
                from_revision=known_revision,
                to_revision=revision,
                hint="A restore or a failover undid changes and audit rows. Check the accounts and bindings.",
            )
        self._last_row = last_row or 0


def not_the_same() -> Refusal:
    return unavailable(
        "it was replaced or restored while the box ran, so the call was not run",
        "Try again shortly. If it lasts, an administrator has to restart the box.",
        Outage,
    )
