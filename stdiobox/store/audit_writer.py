"""Audit rows and spent ids, queued on the event loop and written in batches off it."""

import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

import trio

from stdiobox import logs
from stdiobox.refusals import Refusal
from stdiobox.settings import Settings
from stdiobox.store import retention
from stdiobox.store.audit import StoredRow
from stdiobox.store.records import AuditRow
from stdiobox.store.replay import SpentId
from stdiobox.store.sql import Outage, unavailable
from stdiobox.store.store import Store
from stdiobox.tasks import background

GATHER_SECONDS = 0.08
BATCH_ROWS = 2000
RETRY_SECONDS = 1
LAST_FLUSH_SECONDS = 2
# New calls are refused from the first mark. The rest of the queue is for those that are running by then.
ADMIT_ROWS = 20_000
QUEUE_ROWS = 30_000

log = logs.get("store")


class Batch(NamedTuple):
    size: int
    last_row: StoredRow


class AuditWriter:
    def __init__(self, store: Store) -> None:
        self.observers: list[Callable[[AuditRow], None]] = []
        self._store = store
        self._rows: list[AuditRow] = []
        self._spent: list[SpentId] = []
        self._queued = trio.Event()
        self._closing = trio.Event()
        # Shielded: the rows of calls that a shutdown cancels are recorded after that cancellation.
        self._writing = trio.CancelScope(shield=True)
        self._lane = trio.CapacityLimiter(1)
        self._fault: Refusal | None = None
        self._unconfirmed: Batch | None = None

    def record(self, row: AuditRow) -> None:
        """Never blocks. A row that the queue has no room for goes to the log."""
        if len(self._rows) < QUEUE_ROWS:
            self._rows.append(row)
            self._queued.set()
        else:
            self._log_unwritten(row)
        self.announce(row)

    def announce(self, row: AuditRow) -> None:
        """Tell the metrics and the watchers of a row."""
        for observe in self.observers:
            observe(row)

    def record_spent(self, spent: SpentId) -> None:
        """Call `check_room` first."""
        self._spent.append(spent)
        self._queued.set()

    @property
    def has_room(self) -> bool:
        return len(self._rows) < ADMIT_ROWS and len(self._spent) < ADMIT_ROWS

    def check_room(self) -> None:
        """Refuse a call whose audit row could not be kept."""
        if not self.has_room:
            raise unavailable(
                f"{ADMIT_ROWS} audit rows are waiting to be written, and no call runs without its row",
                "Try again shortly. The box's log says what holds them up.",
                Outage,
            )

    async def flush(self) -> None:
        """Write what is queued now. On a Refusal the rest stays queued."""
        for _ in range(0, max(len(self._rows), len(self._spent)), BATCH_ROWS):
            await self._store.run(self._write_batch, lane=self._lane)

    async def run(self) -> None:
        with self._writing:
            while not self._closing.is_set():
                await self._queued.wait()
                with trio.move_on_after(RETRY_SECONDS if self._fault else GATHER_SECONDS):
                    await self._closing.wait()
                self._queued = trio.Event()
                await self._try_to_flush()
            await self._try_to_flush()
        for row in self._rows.copy():
            self._log_unwritten(row)

    def close(self) -> None:
        """Let `run` write what is left, and end."""
        self._closing.set()
        self._queued.set()
        self._writing.deadline = trio.current_time() + LAST_FLUSH_SECONDS

    async def _try_to_flush(self) -> None:
        try:
            await self.flush()
        except Refusal as fault:
            if self._fault is None:
                log.error(
                    "audit_write_failed", message=fault.message, hint=fault.hint, queued=len(self._rows)
                )
            self._fault = fault
            self._queued.set()
        else:
            if self._fault is not None:
                log.info("audit_write_recovered")
            self._fault = None

    def _write_batch(self) -> None:
        # The thread shortens the queues itself, so a batch whose waiter gave up is not written twice.
        # The lane admits one thread, and the event loop only appends.
        rows, spent = self._rows[:BATCH_ROWS], self._spent[:BATCH_ROWS]
        with self._store.append() as tx:
            # A database that goes away may have committed without saying so.
            sent = self._unconfirmed
            landed = sent.size if sent and tx.audit.holds(sent.last_row) else 0
            if fresh := rows[landed:]:
                tx.audit.add(*fresh)
                self._unconfirmed = Batch(len(rows), tx.audit.last_added())
            tx.spent.add(spent)
        self._unconfirmed = None
        del self._rows[: len(rows)], self._spent[: len(spent)]

    def _log_unwritten(self, row: AuditRow) -> None:
        log.error(
            "audit_row_unwritten",
            at=row.at,
            audit_event=row.event,
            sub_hash=row.sub and self._store.keys.sub_hash(row.sub),
            tool=row.tool,
            profile=row.profile_id,
            outcome=row.outcome,
            code=row.code,
        )


@contextlib.asynccontextmanager
async def open_audit_writer(store: Store, settings: Settings) -> AsyncIterator[AuditWriter]:
    audit_writer = AuditWriter(store)
    async with background(
        audit_writer.run,
        partial(retention.expire_audit, store, settings.audit_retention_days),
        partial(retention.expire_spent_ids, store),
    ):
        try:
            yield audit_writer
        finally:
            audit_writer.close()
