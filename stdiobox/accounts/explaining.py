"""Which account a caller would get, and why: `creds_whoami` and `credsctl explain`."""

from typing import Any

from stdiobox.accounts.directory import Directory, not_covered, refusal_for
from stdiobox.accounts.routing import Caller, Choice, Tier
from stdiobox.provider.catalog import Tool
from stdiobox.provider.descriptor import Variant


async def explain(directory: Directory, caller: Caller, tool: Tool | None = None) -> dict[str, Any]:
    """`would_refuse` is the code that a call would get, or None."""
    provider = directory.provider
    found = await directory.resolve(caller)
    choice = found.choice
    variant = provider.variant(found.profile.variant) if found.profile else None
    refusal = None
    if found.route is None:
        refusal = refusal_for(provider, choice)
    elif tool and variant and not variant.allows(tool.child_name):
        refusal = not_covered(provider, found.route.profile, variant, tool)
    sentences = _reasons(caller, choice) + ([refusal.message, refusal.hint] if refusal else [])
    return {
        "sub": caller.sub,
        "sub_type": caller.sub_type,
        "roles": list(caller.roles),
        "rbac": caller.rbac,
        "profile": choice and choice.profile,
        "tier": choice and choice.tier.value,
        "binding": choice and {"subject": choice.binding.subject, "position": choice.binding.position},
        "not_used": [
            {"subject": each.subject, "position": each.position, "profile": each.profile_id}
            for each in (choice.not_used if choice else ())
        ],
        "tools": tool_patterns(variant) if variant else [],
        "would_refuse": refusal and refusal.code,
        "hint": " ".join(sentences),
    }


def tool_patterns(variant: Variant) -> list[str]:
    return list(variant.tools) or ["*"]


def _reasons(caller: Caller, choice: Choice | None) -> list[str]:
    roles_off = ["Role bindings were skipped, because rbac is off."] if caller.rbac == "off" else []
    if choice is None:
        return roles_off
    if choice.tier is Tier.DEFAULT:
        return [f"No user or role binding matches, so the default applies: {choice.profile}.", *roles_off]
    winner = choice.binding
    reasons = [f"The binding {winner.subject} gives {choice.profile}."]
    if not choice.not_used:
        return reasons
    loser = choice.not_used[0]
    move = f"creds_bind {loser.subject} {loser.profile_id} --replace --position {winner.position or 1}"
    reasons += [
        f"It was used because it is higher in the order than {loser.subject}.",
        f"To move {loser.subject} up, an administrator runs {move}.",
    ]
    if choice.tier is Tier.USER:
        reasons.append(f"No role applies before creds_unbind {winner.subject}, whatever its position.")
    return reasons
