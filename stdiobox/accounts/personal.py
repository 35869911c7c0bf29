"""A person's own account: saving it, taking it away, and ending whatever they have begun to connect."""

import secrets
import time
from dataclasses import dataclass, replace

import trio

from stdiobox import logs, stamps
from stdiobox.accounts import names, ownership
from stdiobox.accounts.context import AccountStore, Actor, Change
from stdiobox.accounts.oauth.grant import Grant
from stdiobox.accounts.revocation import LostGrant
from stdiobox.accounts.waiting import Candidate
from stdiobox.refusals import Refusal
from stdiobox.store.connections import WaitingAccount
from stdiobox.store.store import Transaction

SWEEP_SECONDS = 30
SWEEPER = "box:expiry"
# How long a grant that waited for its code is kept for another try at revoking it.
UNREVOKED_SECONDS = 30 * 86400

log = logs.get("accounts")


@dataclass(frozen=True)
class Removal:
    """`revoked` is false for a pasted token, and where the vendor offers no revocation or it `failed`."""

    deleted: bool
    revoked: bool = False
    failed: Refusal | None = None


class PersonalAccounts:
    """`tx.profiles.owned_by(sub)` finds them."""

    def __init__(self, context: AccountStore) -> None:
        self._context = context
        self._provider = context.provider.name

    def require_free(self, tx: Transaction, sub: str) -> None:
        """What an administrator has set up for a person stands."""
        subject, own = names.user_subject(sub), ownership.personal_id(self._provider, sub)
        if (binding := tx.bindings.get(self._provider, subject)) and binding.profile_id != own:
            raise Refusal(
                "binding_exists",
                f"An administrator has bound you to {binding.profile_id}, so you cannot connect your own.",
                f"Ask an administrator to remove that binding: creds_unbind {subject}.",
                subject=subject,
                profile=binding.profile_id,
            )
        if (profile := tx.profiles.get(own)) and profile.owner != sub:
            message = (
                f"Your account would be named {own}, and an administrator has made a profile of that name."
            )
            raise Refusal("profile_exists", message, "Ask an administrator to delete it.", profile=own)

    def save(self, change: Change, sub: str, candidate: Candidate) -> None:
        """Create or replace it, and bind its owner."""
        tx, values = change.tx, candidate.values
        subject, own = names.user_subject(sub), ownership.personal_id(self._provider, sub)
        self.require_free(tx, sub)
        profile = change.get_or_add(own, values.variant, values.public, owner=sub)
        change.save(profile, values, candidate.verdict, candidate.grant)
        if tx.bindings.get(self._provider, subject) is None:
            tx.bindings.put(self._provider, subject, own, sub)

    async def remove(self, actor: Actor, profile_id: str, *, keep_unrevoked: bool) -> Removal:
        """Revoke, unbind, delete, and stop the child.

        With `keep_unrevoked`, an account whose revocation fails stays as it is, for another try.
        """
        context, revoked, failed = self._context, False, None
        if grant := await context.read(lambda tx: Grant.of_profile(tx, profile_id)):
            try:
                revoked = await context.oauth.revoke(grant)
            except Refusal as refusal:
                failed = refusal.copy()
        if failed and keep_unrevoked:
            return Removal(deleted=False, failed=failed)

        def write(change: Change) -> None:
            # A refresh may have ended while the vendor was being asked.
            if (newer := Grant.of_profile(change.tx, profile_id)) and newer != grant:
                change.lost.append(LostGrant(profile_id, newer, None))
            for binding in change.tx.bindings.of_profile(profile_id):
                change.tx.bindings.delete(self._provider, binding.subject)
            if change.tx.profiles.delete(profile_id):
                change.record("disconnect", profile_id, revoked=revoked)
            change.deleted.append(profile_id)

        await context.change(actor, write)
        return Removal(True, revoked, failed)

    async def end_connections(self, actor: Actor, sub: str, *, keep_unrevoked: bool) -> Removal:
        """End the person's links and sign-ins with this provider, and destroy what waits for their code.

        `deleted` says whether anything waited. With `keep_unrevoked`, a grant whose revocation fails is kept
        for another try, under no code.
        """

        def write(change: Change) -> tuple[WaitingAccount | None, LostGrant | None]:
            change.tx.connect_links.delete_of(sub, self._provider)
            waiting = change.tx.waiting.get(self._provider, sub)
            return waiting, self.destroy(change, waiting, "ended", leaving=True) if waiting else None

        waiting, lost = await self._context.change(actor, write)
        if not (waiting and lost and lost.failed and keep_unrevoked):
            return Removal(deleted=waiting is not None)
        until = stamps.stamp(time.time() + UNREVOKED_SECONDS)
        kept = replace(waiting, code_hash=secrets.token_hex(32), expires_at=until)
        await self._context.write(lambda tx: tx.waiting.put(kept))
        return Removal(deleted=False, failed=lost.failed)

    def destroy(
        self, change: Change, waiting: WaitingAccount, why: str, *, leaving: bool = False
    ) -> LostGrant | None:
        change.tx.waiting.delete(waiting)
        change.note("connect_abandoned", subject=names.user_subject(waiting.owner), reason=why)
        candidate = Candidate.from_bytes(self._context.provider, waiting.body)
        if candidate is None or candidate.grant is None:
            return None
        change.lost.append(lost := LostGrant(waiting.profile_id, candidate.grant, waiting.identity, leaving))
        return lost

    async def sweep(self) -> None:
        """Destroy what has waited in vain."""

        def write(change: Change) -> None:
            for waiting in change.tx.waiting.expired(self._provider):
                self.destroy(change, waiting, "expired")

        if await self._context.read(lambda tx: tx.waiting.expired(self._provider)):
            await self._context.change(Actor(SWEEPER), write)

    async def sweep_forever(self) -> None:
        while True:
            await trio.sleep(SWEEP_SECONDS)
            try:
                await self.sweep()
            except Refusal as refusal:
                log.debug("sweep_failed", code=refusal.code)
