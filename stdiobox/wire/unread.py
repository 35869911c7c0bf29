"""Replies that wait for their readers. Whoever is behind gets no new one, and only a stalled one is cut."""

import trio
from msgspec import Struct

from stdiobox import logs
from stdiobox.budgets import MIB, Budget, Hold
from stdiobox.wire.direct import Outbox

# A reply's size is not known before it is there, so this can be passed by the calls that run.
MAX_UNREAD_BYTES = 128 * MIB
NEVER_BEHIND_BYTES = 4 * MIB
CHECK_SECONDS = 5
# While the budget is wanted, a reader that is behind must take this much for each check.
STEADY_BYTES = MIB
# Behind the kernel's buffers even a steady reader moves in bursts, so it may be ahead by this much.
MAX_LEAD_BYTES = 2 * STEADY_BYTES

log = logs.get("http")


def unread_budget() -> Budget:
    return Budget(MAX_UNREAD_BYTES)


class Reader(Struct):
    """A caller or a job, over all of its connections."""

    budget: Budget
    name: str = ""

    @property
    def is_behind(self) -> bool:
        if not self.budget.used:
            return False
        free = self.budget.total - self.budget.used
        return self.budget.held(self.name) > max(free, NEVER_BEHIND_BYTES) or free < -2 * self.budget.total

    async def catch_up(self) -> None:
        while self.is_behind:
            await self.budget.freed()

    async def deliver(self, outbox: Outbox, size: int, patience_seconds: float) -> bool:
        """Flush a reply of this size. False when it was given up, and the connection must be closed."""
        moved_at, lead = trio.current_time(), STEADY_BYTES
        with Hold(self.budget, self.name, size):
            while outbox.unsent_bytes:
                before = outbox.sent_bytes
                with trio.move_on_after(min(CHECK_SECONDS, patience_seconds)):
                    await outbox.flush()
                # The kernel reports room only when there is much of it.
                outbox.write_now()
                taken, now = outbox.sent_bytes - before, trio.current_time()
                moved_at = now if taken else moved_at
                lead = min(max(lead, 0) + taken - STEADY_BYTES, MAX_LEAD_BYTES)
                crowded = self.budget.is_wanted and self.is_behind
                if outbox.unsent_bytes and crowded and lead < 0:
                    return cut(outbox, "it was hardly read, and too many replies are waiting")
                if outbox.unsent_bytes and now - moved_at >= patience_seconds:
                    return cut(outbox, f"nothing was read for {patience_seconds:g} seconds")
        return True


def cut(outbox: Outbox, reason: str) -> bool:
    hint = "Its call has run, and the audit says how that ended."
    log.warning("reply_cut", reason=reason, unsent_bytes=outbox.unsent_bytes, hint=hint)
    outbox.abandon()
    return False
