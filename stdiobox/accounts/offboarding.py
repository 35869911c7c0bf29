"""A person leaves: block them first, and then take away all that is theirs."""

from collections.abc import Sequence
from typing import Any

from stdiobox.accounts import blocking, names, ownership
from stdiobox.accounts.context import Actor, Change
from stdiobox.accounts.operations import Accounts
from stdiobox.accounts.routing import Caller
from stdiobox.refusals import Refusal, invalid
from stdiobox.store.store import Transaction


def subject_of(text: str) -> str:
    if text == names.DEFAULT:
        raise invalid(
            "The default is not a person.", "Name an email or svc:<name>; unbind removes the default."
        )
    try:
        return names.user_subject(Caller.parse(text).sub)
    except Refusal:
        hint = "Name an email or svc:<name>, without spaces; unbind removes a role's binding."
        raise invalid("Only a person or a service can be offboarded.", hint) from None


async def offboard(
    served: Sequence[Accounts], actor: Actor, subject: str, *, dry_run: bool
) -> dict[str, Any]:
    """`served` has each provider that can be loaded. Running it again finishes what is listed in `errors`."""
    by_name, sub = {each.provider.name: each for each in served}, subject.removeprefix(names.USER)

    def survey(tx: Transaction) -> dict[str, Any]:
        return {
            "subject": subject,
            "dry_run": dry_run,
            "blocked": tx.blocks.has(subject) or not dry_run,
            "unbound": [each.profile_id for each in blocking.bindings_of(tx, subject)],
            "profiles": [
                {"profile": each.id, "revoked": False, "deleted": False} for each in tx.profiles.owned_by(sub)
            ],
            "links_ended": tx.connect_links.count_of(sub) + tx.links.count_by(sub) + len(tx.waiting.of(sub)),
            "errors": [],
        }

    def write(change: Change) -> dict[str, Any]:
        found = survey(change.tx)
        blocking.block(change, subject, by_name)
        change.tx.connect_links.delete_of(sub)
        # With a link that they asked for as an administrator, they could still change a shared account.
        change.tx.links.revoke_by(sub)
        change.record("offboard", subject=subject, unbound=found["unbound"])
        return found

    if dry_run:
        return await served[0].context.read(survey)
    report = await served[0].context.change(actor, write)
    for accounts in served:
        if failed := (await accounts.personal.end_connections(actor, sub, keep_unrevoked=True)).failed:
            waited_for = ownership.personal_id(accounts.provider.name, sub)
            report["errors"].append({"profile": waited_for, "unconfirmed": True} | failed.as_json())
    for row in report["profiles"]:
        fault: Refusal | None = _not_served(row["profile"])
        if owning := by_name.get(row["profile"].partition("/")[0]):
            removal = await owning.personal.remove(actor, row["profile"], keep_unrevoked=True)
            row["revoked"], row["deleted"], fault = removal.revoked, removal.deleted, removal.failed
        if fault:
            report["errors"].append({"profile": row["profile"]} | fault.as_json())
    return report


async def undo(accounts: Accounts, actor: Actor, subject: str, *, dry_run: bool) -> dict[str, Any]:
    """Only the block is lifted: bindings and accounts do not come back."""

    def write(change: Change) -> bool:
        if was_blocked := blocking.unblock(change, subject):
            change.record("offboard_undo", subject=subject)
        return was_blocked

    context = accounts.context
    was_blocked = await (
        context.read(lambda tx: tx.blocks.has(subject)) if dry_run else context.change(actor, write)
    )
    return {
        "subject": subject,
        "dry_run": dry_run,
        "blocked": was_blocked and dry_run,
        "was_blocked": was_blocked,
    }


def _not_served(profile_id: str) -> Refusal:
    message = f"The provider of {profile_id} is not served here, so its token cannot be revoked."
    return Refusal("unknown_provider", message, "Run this again with that provider's settings.")
