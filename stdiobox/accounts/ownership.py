"""What makes a profile personal: it serves its owner alone, and only its owner puts secrets in. No I/O."""

import hashlib
import re

from stdiobox.accounts import names
from stdiobox.refusals import Refusal
from stdiobox.store.records import Profile

HASH_CHARACTERS = 24
OWNER_CONNECTS = "Its owner connects it again with creds_connect."


def personal_id(provider: str, sub: str) -> str:
    """Made with no key, so that it is the same after a rekey and in another box."""
    digest = hashlib.sha256(sub.encode(errors="surrogatepass")).hexdigest()
    return f"{provider}/personal-{digest[:HASH_CHARACTERS]}"


def is_personal_id(profile_id: str) -> bool:
    """Good enough to word a hint. Rights go by the profile's `owner`."""
    return re.search(rf"/personal-[0-9a-f]{{{HASH_CHARACTERS}}}$", profile_id) is not None


def may_bind(owner: str | None, subject: str) -> bool:
    return owner is None or subject == names.user_subject(owner)


def require_not_personal(profile: Profile | None) -> None:
    if profile and profile.owner is not None:
        raise profile_is_personal(profile.id)


def profile_is_personal(profile_id: str) -> Refusal:
    return Refusal(
        "profile_is_personal",
        f"{profile_id} is a personal account: it serves only its owner, and only they can change it.",
        f"{OWNER_CONNECTS} For anyone else, use or create another profile.",
        profile=profile_id,
    )
