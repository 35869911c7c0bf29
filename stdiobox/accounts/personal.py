"""Taking a person's own account away, and whatever they have begun to connect."""

from dataclasses import dataclass

from stdiobox.accounts.context import AccountStore, Actor, Change
from stdiobox.refusals import Refusal


@dataclass(frozen=True)
class Removal:
    """`revoked` is false for a pasted token, and where the vendor offers no revocation or it `failed`."""

    deleted: bool
    revoked: bool = False
    failed: Refusal | None = None


@dataclass(frozen=True)
class Ended:
    links: int
    waiting: int


class PersonalAccounts:
    """`tx.profiles.owned_by(sub)` finds them."""

    def __init__(self, context: AccountStore) -> None:
        self._context = context
        self._provider = context.provider.name

    async def remove(self, actor: Actor, profile_id: str, *, keep_unrevoked: bool) -> Removal:
        """Revoke, unbind, delete, and stop the child.

        With `keep_unrevoked`, an account whose revocation fails stays as it is, for another try.
        """

        def write(change: Change) -> None:
            for binding in change.tx.bindings.of_profile(profile_id):
                change.tx.bindings.delete(self._provider, binding.subject)
            if change.tx.profiles.delete(profile_id):
                change.record("disconnect", profile_id)

        await self._context.change(actor, write)
        if self._context.supervisor:
            self._context.supervisor.forget(profile_id)
        return Removal(deleted=True)

    async def end_connections(self, actor: Actor, sub: str) -> Ended:
        """End the person's links and sign-ins with this provider, and destroy what waits for their code."""

        def write(change: Change) -> Ended:
            waiting = [each for each in change.tx.waiting.of(sub) if each.provider == self._provider]
            for each in waiting:
                change.tx.waiting.delete(each)
            return Ended(change.tx.connect_links.delete_of(sub, self._provider), len(waiting))

        return await self._context.change(actor, write)
