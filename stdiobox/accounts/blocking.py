"""Blocking a subject in the whole store, in a way that a replica of 0.4.0 obeys too.

That release has no table of blocks. So the subject is also bound, with each provider, to a profile that never
has secrets: a person's own binding beats every role and the default.
"""

from collections.abc import Collection

from stdiobox.accounts.context import Change
from stdiobox.store.records import Binding, Profile
from stdiobox.store.store import Transaction

# With a dot, so that no profile of a person's choosing can have this name.
DEAD_END = "offboarded.people"
# With a space, so that it is no subject. Having an owner keeps the profile from every rotation and sync.
_NOBODY = "nobody (offboarded)"


def is_dead_end(profile_id: str) -> bool:
    return profile_id.endswith(f"/{DEAD_END}")


def bindings_of(tx: Transaction, subject: str) -> list[Binding]:
    found = (tx.bindings.get(provider, subject) for provider in tx.profiles.providers())
    return [each for each in found if each and not is_dead_end(each.profile_id)]


def block(change: Change, subject: str, served: Collection[str]) -> None:
    """It replaces the subject's bindings, and may be done again."""
    tx, by = change.tx, change.actor.sub
    tx.blocks.delete(subject)
    for provider in {*served, *tx.profiles.providers()}:
        dead_end = Profile(provider=provider, name=DEAD_END, variant="none", created_by=by, owner=_NOBODY)
        if tx.profiles.get(dead_end.id) is None:
            tx.profiles.add(dead_end)
        tx.bindings.put(provider, subject, dead_end.id, by)
    tx.blocks.add(subject, by)


def unblock(change: Change, subject: str) -> bool:
    tx = change.tx
    was_blocked = tx.blocks.delete(subject)
    for provider in tx.profiles.providers():
        if (binding := tx.bindings.get(provider, subject)) and is_dead_end(binding.profile_id):
            tx.bindings.delete(provider, subject)
            if not tx.bindings.of_profile(binding.profile_id):
                tx.profiles.delete(binding.profile_id)
    return was_blocked
