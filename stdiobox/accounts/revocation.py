"""Revoking a grant that was replaced, deleted or abandoned.

Some vendors end all of a person's grants with any one of them, so one is revoked only if no live account
is, or may be, the same person at the vendor.
"""

from dataclasses import dataclass

from stdiobox import logs
from stdiobox.accounts.oauth.grant import Grant
from stdiobox.accounts.oauth.vendor import OAuth
from stdiobox.refusals import Refusal
from stdiobox.store.store import Store, Transaction

log = logs.get("accounts")


@dataclass
class LostGrant:
    """With `leaving`, the profile that the grant was for does not count as live."""

    profile_id: str
    grant: Grant
    identity: str | None
    leaving: bool = False
    failed: Refusal | None = None

    async def revoke_if_unused(self, store: Store, oauth: OAuth) -> None:
        try:
            if not await store.reading(self._in_use):
                await oauth.revoke(self.grant)
        except Refusal as refusal:
            log.warning(
                "revocation_failed", profile=self.profile_id, code=refusal.code, message=refusal.message
            )
            self.failed = refusal.copy()

    def _in_use(self, tx: Transaction) -> bool:
        profile_id, identity, provider = self.profile_id, self.identity, self.profile_id.partition("/")[0]
        own = None if self.leaving else tx.profiles.get(profile_id)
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
