"""Who gets a child when there are more accounts than BOX_MAX_INSTANCES: first come, first seated."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import trio

from stdiobox.instances.instance import Instance

USHER_SECONDS = 0.1
# A child keeps its seat this long after it is ready, so that its start was worth the cost.
TENURE_SECONDS = 5
# Within that time, so short a gap between two calls does not make it idle.
BETWEEN_CALLS_SECONDS = 0.2
# A child that has not drained by then may be in a long call, so one more is asked.
ASK_ANOTHER_SECONDS = 2
# After this it serves the calls that it has held back, well before their wait for a turn runs out.
MAX_DRAIN_SECONDS = 20


@dataclass(eq=False)
class _Place:
    calls: int = 0
    # From here on a seat is kept for the account, until it is taken or the last call has left.
    called: trio.Event = field(default_factory=trio.Event)


class Seats:
    """`serving` is the supervisor's own table, and `evict` takes an instance out of it."""

    def __init__(
        self, limit: int, serving: Mapping[str, Instance], evict: Callable[[Instance], None], *, queues: bool
    ) -> None:
        self._limit = limit
        self._serving = serving
        self._evict = evict
        self._gap_seconds = BETWEEN_CALLS_SECONDS if queues else 0
        self._queue: dict[str, _Place] = {}
        self._called: dict[str, _Place] = {}
        self._joined = trio.Event()

    def take(self, profile: str) -> bool:
        """Whether an instance for this profile may be added now."""
        return self._called.pop(profile, None) is not None or (not self._queue and self._make_room())

    @contextmanager
    def place(self, profile: str) -> Iterator[trio.Event]:
        """The account's one place in the queue. The event says that `take` will now succeed."""
        place = self._queue.setdefault(profile, _Place())
        place.calls += 1
        self._joined.set()
        try:
            yield place.called
        finally:
            place.calls -= 1
            for places in (self._queue, self._called):
                if not place.calls and places.get(profile) is place:
                    del places[profile]

    def dismiss(self) -> None:
        """Wake all who wait, and keep no seat for them."""
        while self._queue:
            self._queue.popitem()[1].called.set()

    async def usher_forever(self) -> None:
        while True:
            await self._joined.wait()
            while self._queue and self._make_room():
                profile = next(iter(self._queue))
                self._called[profile] = place = self._queue.pop(profile)
                place.called.set()
            self._ask_to_give_way(len(self._queue))
            if self._queue:
                await trio.sleep(USHER_SECONDS)
            else:
                self._joined = trio.Event()

    def _make_room(self) -> bool:
        if len(self._serving) + len(self._called) < self._limit:
            return True
        if idle := [instance for instance in self._serving.values() if self._can_go(instance)]:
            self._evict(min(idle, key=lambda instance: (instance.users > 0, instance.last_used)))
        return bool(idle)

    def _can_go(self, instance: Instance) -> bool:
        if instance.giving_way_since is not None:
            return instance.users == instance.awaiting_turns
        now = trio.current_time()
        return not instance.users and (
            now >= instance.last_used + self._gap_seconds or now >= instance.seated_at + TENURE_SECONDS
        )

    def _ask_to_give_way(self, wanted: int) -> None:
        now, promised = trio.current_time(), 0
        for instance in self._serving.values():
            if (since := instance.giving_way_since) is None:
                continue
            if not wanted:
                instance.stay()
            elif instance.turns.are_awaited and now >= since + MAX_DRAIN_SECONDS:
                instance.stay()
                instance.seated_at = now
            elif now < since + ASK_ANOTHER_SECONDS:
                promised += 1
        due = [
            instance
            for instance in self._serving.values()
            if instance.giving_way_since is None and now >= instance.seated_at + TENURE_SECONDS
        ]
        for instance in sorted(due, key=lambda instance: instance.seated_at)[: max(0, wanted - promised)]:
            instance.give_way()
