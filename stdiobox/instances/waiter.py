"""One call's waits: for a seat, for a turn, and for its caller to read earlier replies."""

from collections.abc import Awaitable, Callable

import trio
from msgspec import Struct, field

from stdiobox.instances.turns import TURN_WAIT_SECONDS, Turns, busy
from stdiobox.provider.account import Account
from stdiobox.wire.unread import Reader

# A call that has waited for longer may no longer be its account's.
ROUTE_LASTS_SECONDS = 1


class Waiter(Struct):
    """`route` finds the call's account afresh, and raises Refusal when it has none."""

    caller: str = ""
    route: Callable[[], Awaitable[Account]] | None = None
    reader: Reader | None = None
    queued_seconds: float = 0
    _turn_seconds_left: float = TURN_WAIT_SECONDS
    _routed_at: float = field(default_factory=trio.current_time)

    @property
    def is_behind(self) -> bool:
        return self.reader is not None and self.reader.is_behind

    async def catch_up(self) -> None:
        """For one who is behind. Raises Refusal."""
        assert self.reader is not None
        with trio.move_on_after(max(0, self._turn_seconds_left)) as waiting:
            await self.reader.catch_up()
        if waiting.cancelled_caught:
            raise busy(f"Too many large replies have not been read for {TURN_WAIT_SECONDS} seconds.")
        self._turn_seconds_left = waiting.deadline - trio.current_time()

    async def wait_for_turn(self, turns: Turns) -> None:
        """After `take_now` has said no. Raises Refusal."""
        deadline = trio.current_time() + self._turn_seconds_left
        await turns.wait(self.caller, deadline)
        self._turn_seconds_left = deadline - trio.current_time()

    async def route_again(self, account: Account) -> Account:
        found = await self.route() if self.route else account
        self._routed_at = trio.current_time()
        return found

    @property
    def is_stale(self) -> bool:
        return trio.current_time() - self._routed_at > ROUTE_LASTS_SECONDS
