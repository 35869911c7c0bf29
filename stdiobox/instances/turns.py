"""An account's calls at once. When more want to run, the turns go round by caller."""

from collections import Counter

import trio

from stdiobox.refusals import Refusal

CALLS_AT_ONCE = 8
TURN_WAIT_SECONDS = 30


class Turns:
    def __init__(self, profile: str) -> None:
        self._profile = profile
        self._paused = False
        self._taken = 0
        self._held: Counter[str] = Counter()
        # The callers in the order of the round, and each one's calls in the order of arrival.
        self._waiting: dict[str, dict[trio.Event, None]] = {}

    @property
    def are_awaited(self) -> bool:
        return bool(self._waiting)

    def take_now(self, caller: str) -> bool:
        if self._paused or self._taken >= CALLS_AT_ONCE:
            return False
        self._taken += 1
        self._held[caller] += 1
        return True

    async def wait(self, caller: str, deadline: float) -> None:
        """After `take_now` has said no. Raises Refusal when no turn has come by the deadline."""
        given = trio.Event()
        self._waiting.setdefault(caller, {})[given] = None
        with trio.move_on_at(deadline):
            try:
                await given.wait()
                return
            except BaseException:
                if given.is_set():
                    self.give_back(caller)
                else:
                    self._leave(caller, given)
                raise
        raise busy(
            f"The account {self._profile} has had {CALLS_AT_ONCE} calls in flight "
            f"for {TURN_WAIT_SECONDS} seconds."
        )

    def give_back(self, caller: str) -> None:
        self._taken -= 1
        self._held[caller] -= 1
        if not self._held[caller]:
            del self._held[caller]
        self._hand_on()

    def pause(self) -> None:
        """Calls that run go on, and no other begins."""
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        self._hand_on()

    def _hand_on(self) -> None:
        while self._waiting and self.take_now(caller := self._next_caller()):
            given = next(iter(self._waiting[caller]))
            self._waiting[caller] = self._waiting.pop(caller)
            self._leave(caller, given)
            given.set()

    def _next_caller(self) -> str:
        """The first of those who hold the fewest turns, so that long calls do not gather all of them."""
        without = next((caller for caller in self._waiting if caller not in self._held), None)
        return min(self._waiting, key=self._held.__getitem__) if without is None else without

    def _leave(self, caller: str, given: trio.Event) -> None:
        del self._waiting[caller][given]
        if not self._waiting[caller]:
            del self._waiting[caller]


def busy(message: str) -> Refusal:
    hint = "This call did not run. Try again when fewer run at once."
    return Refusal("instance_busy", message, hint, retryable=True)
