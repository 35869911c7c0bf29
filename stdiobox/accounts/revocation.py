"""Revoking a grant that was replaced, deleted or abandoned.

Some vendors end all of a person's grants with any one of them, so one is revoked only if no live account
is, or may be, the same person at the vendor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from stdiobox import logs
from stdiobox.accounts.context import AccountStore, Change
from stdiobox.accounts.oauth.grant import Grant
from stdiobox.accounts.waiting import Candidate
from stdiobox.refusals import Refusal
from stdiobox.store.records import Profile
from stdiobox.store.store import Transaction

log = logs.get("accounts")


def replace_account(context: AccountStore, change: Change, profile: Profile, candidate: Candidate) -> None:
    with of_lost_grant(context, change, profile.id):
        change.save(profile, candidate.values, candidate.verdict)
        if candidate.grant:
            context.oauth.save(change, profile.id, candidate.grant)


@contextmanager
def of_lost_grant(context: AccountStore, change: Change, profile_id: str) -> Iterator[None]:
    """Around whatever may replace a profile's secrets, or delete it."""
    before = change.tx.grants.load(profile_id)
    profile = change.tx.profiles.get(profile_id) if before else None
    yield
    if before and profile and ((after := change.tx.grants.load(profile_id)) is None or after.id != before.id):
        abandon(context, change, profile_id, Grant.from_bytes(before.body), profile.last_check.identity)


def abandon(
    context: AccountStore,
    change: Change,
    profile_id: str,
    grant: Grant,
    identity: str | None,
    *,
    leaving: bool = False,
    on_failure: Callable[[Refusal], object] = lambda _: None,
) -> None:
    """Once `change` is on disk. With `leaving`, the profile that the grant was for does not count as live."""
    step = partial(_revoke_if_unused, context, profile_id, grant, identity, leaving, on_failure)
    change.afterwards.append(step)


async def _revoke_if_unused(
    context: AccountStore,
    profile_id: str,
    grant: Grant,
    identity: str | None,
    leaving: bool,
    on_failure: Callable[[Refusal], object],
) -> None:
    provider = context.provider.name

    def in_use(tx: Transaction) -> bool:
        own = None if leaving else tx.profiles.get(profile_id)
        # A sign-in whose identity is not known is taken for the same person as the profile's other accounts.
        counts = own and (own.last_check.identity or tx.grants.load(profile_id))
        kin = [own.last_check.identity] if own and counts else []
        kin += tx.waiting.identities(provider, profile_id)
        if identity is None:
            return bool(kin)
        elsewhere = tx.profiles.with_identity(provider, identity) - {profile_id}
        return (
            bool(elsewhere) or None in kin or identity in kin or tx.waiting.has_identity(provider, identity)
        )

    try:
        if not await context.read(in_use):
            await context.oauth.revoke(grant)
    except Refusal as refusal:
        log.warning("revocation_failed", profile=profile_id, code=refusal.code, message=refusal.message)
        on_failure(refusal.copy())
