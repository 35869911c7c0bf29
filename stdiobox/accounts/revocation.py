"""Revoking a grant that was replaced or abandoned.

Some vendors end all of a person's grants with any one of them, so one is revoked only if no live account
is, or may be, the same person at the vendor.
"""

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
    if replaced := context.oauth.load(change.tx, profile.id):
        abandon(context, change, profile.id, replaced, profile.last_check.identity)
    change.save(profile, candidate.values, candidate.verdict)
    if candidate.grant:
        context.oauth.save(change, profile.id, candidate.grant)


def abandon(
    context: AccountStore,
    change: Change,
    profile_id: str,
    grant: Grant,
    identity: str | None,
    *,
    leaving: bool = False,
) -> None:
    """Once `change` is on disk. With `leaving`, the profile that the grant was for does not count as live."""
    change.afterwards.append(partial(_revoke_if_unused, context, profile_id, grant, identity, leaving))


async def _revoke_if_unused(
    context: AccountStore, profile_id: str, grant: Grant, identity: str | None, leaving: bool
) -> None:
    provider = context.provider.name

    def in_use(tx: Transaction) -> bool:
        own = None if leaving else tx.profiles.get(profile_id)
        # Whose identity is not known is taken for the same person as the profile's other accounts.
        kin = [own.last_check.identity] if own and own.version else []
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
