"""What several owners share, and the one rule for each owner's part of it. docs/shares.md lists them all."""

import math
from collections.abc import Hashable
from typing import Self
from weakref import WeakValueDictionary

import trio

KIB = 1024
MIB = 1024 * KIB


class Budget:
    """An owner leaves as much free as it holds. So one gets half, and there is always room for less.

    With a `ratio` of 2 it may hold twice what it leaves. `each` is a fixed bound beside that.
    """

    def __init__(self, total: int, *, ratio: int = 1, each: float = math.inf) -> None:
        self.total = total
        self.used = 0
        self._ratio = ratio
        self._each = each
        self._held: dict[Hashable, int] = {}
        self._freed = trio.lowlevel.ParkingLot()

    @property
    def is_wanted(self) -> bool:
        """Whether it is overdrawn, or someone waits for it."""
        return self.used > self.total or bool(self._freed)

    def held(self, owner: Hashable) -> int:
        return self._held.get(owner, 0)

    def fits(self, owner: Hashable, amount: int) -> bool:
        held = self._held.get(owner, 0) + amount
        return held <= self._each and held <= self._ratio * (self.total - self.used - amount)

    def counted(self, size: int) -> int:
        """One message counts as a quarter at most, so a raised BOX_MAX_MESSAGE_BYTES can be used."""
        return min(size, self.total // 4)

    def add(self, owner: Hashable, amount: int) -> None:
        self.used += amount
        if held := self._held.pop(owner, 0) + amount:
            self._held[owner] = held
        if amount < 0 and self._freed:
            self._freed.unpark_all()

    async def freed(self) -> None:
        """Wait until someone gives something back."""
        await self._freed.park()


class Hold:
    """An amount that counts against an owner until the block ends. Whether it fits is asked before."""

    __slots__ = ("amount", "budget", "owner")

    def __init__(self, budget: Budget, owner: Hashable, amount: int = 0) -> None:
        self.budget, self.owner, self.amount = budget, owner, amount
        budget.add(owner, amount)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def resize(self, amount: int) -> None:
        self.budget.add(self.owner, amount - self.amount)
        self.amount = amount


class AtOnce:
    """So many at once for each owner, and the rest in line. Nothing is kept of an owner who has none."""

    def __init__(self, each: int) -> None:
        self._each = each
        self._of: WeakValueDictionary[str, trio.Semaphore] = WeakValueDictionary()

    def of(self, owner: str) -> trio.Semaphore:
        return self._of.setdefault(owner, trio.Semaphore(self._each))
