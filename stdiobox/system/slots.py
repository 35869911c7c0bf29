"""Slot numbers. A slot is a home directory and, where uids can be separated, a uid."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stdiobox import logs
from stdiobox.refusals import Refusal

SLOT_COUNT = 1024

log = logs.get("slots")


@dataclass
class Slot:
    number: int
    quarantined: bool = False

    def quarantine(self) -> None:
        """Never give this slot out again: something of its last owner may still be in it."""
        if not self.quarantined:
            log.error("slot_quarantined", slot=self.number, hint="Restart the box to get the slot back.")
        self.quarantined = True


class Slots:
    def __init__(self, count: int = SLOT_COUNT) -> None:
        self._count = count
        self._taken: set[int] = set()

    @property
    def free(self) -> int:
        return self._count - len(self._taken)

    @contextmanager
    def claim(self) -> Iterator[Slot]:
        number = next((each for each in range(self._count) if each not in self._taken), None)
        if number is None:
            raise Refusal(
                "instances_exhausted",
                f"All {self._count} slots of this box are in use or quarantined.",
                "Try again shortly. If it lasts, ask an administrator to restart the box.",
                retryable=True,
            )
        slot = Slot(number)
        self._taken.add(number)
        try:
            yield slot
        finally:
            if not slot.quarantined:
                self._taken.remove(number)
