"""What every call needs from the store before it may run: its assertion spent, and the revision."""

import contextlib
from collections.abc import AsyncIterator
from typing import Protocol

from stdiobox.settings import Settings
from stdiobox.store.admission_local import LocalAdmission
from stdiobox.store.journal import Journal
from stdiobox.store.opening import Store
from stdiobox.store.sqlite import Sqlite
from stdiobox.tasks import beside


class Admission(Protocol):
    @property
    def remembered(self) -> int: ...

    @property
    def away(self) -> bool:
        """Whether the last trip to the database failed."""

    async def spend(self, jti: str, expires_at: float) -> int:
        """Accept `jti` once, remember it until the epoch `expires_at`, and return the present revision.

        Raises Refusal: `identity_rejected` for a replay or a full memory, else `store_unavailable`.
        """

    async def revision(self) -> int:
        """At least as new as every change acknowledged before this was called."""

    async def ready(self) -> bool:
        """Whether a call would get past the store now."""

    def recall(self) -> None:
        """Blocks. Once, before the first call: learn what was spent before this box started."""

    async def run(self) -> None:
        """The background work; it never returns."""


@contextlib.asynccontextmanager
async def open_admission(store: Store, journal: Journal, settings: Settings) -> AsyncIterator[Admission]:
    admission: Admission
    if isinstance(store.database, Sqlite):
        admission = LocalAdmission(store, journal, settings.replay_max_entries)
    else:
        from stdiobox.store.admission_shared import SharedAdmission

        admission = SharedAdmission(store, journal, settings.replay_max_entries)
    await store.run(admission.recall)
    async with beside(admission.run):
        yield admission
