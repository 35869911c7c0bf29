"""The account that `stdio-box dev` makes, so that the first call needs no administrator."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from stdiobox.accounts import fields, names
from stdiobox.accounts.context import Actor
from stdiobox.accounts.operations import Accounts
from stdiobox.provider.descriptor import Provider, Variant

ACTOR = "cli:dev"


@dataclass(frozen=True)
class Wish:
    """A variant and those of its non-secret fields that were given."""

    variant: Variant
    public: Mapping[str, str]


def wish_from(provider: Provider, variant_name: str | None, given: Mapping[str, str]) -> Wish | None:
    """What --variant and --field ask for. Without --variant, the first variant that has just those fields."""
    if secret := [each.name for each in provider.fields if each.secret and each.name in given]:
        raise names.invalid(
            f"{', '.join(secret)} is a secret, and other users can read a command line.",
            "Leave it out: dev prints a link to a form for it.",
        )
    if variant_name is None and not given:
        return None
    variant = _variant_with(provider, set(given)) if variant_name is None else None
    variant = variant or fields.named_variant(provider, variant_name)
    return Wish(variant, fields.public_values(provider, variant, given))


async def set_up(accounts: Accounts, wish: Wish | None) -> str | None:
    """Make the wished account, or the simplest one in an empty store, the default. Returns a form's link."""
    provider = accounts.provider
    known = await accounts.context.read(lambda tx: tx.profiles.all(provider.name))
    if wish is None:
        simplest = None if known else _variant_with(provider, set())
        if simplest is None:
            return None
        wish = Wish(simplest, {})
    # One profile a variant, so that trying another variant loses no secret.
    name = f"dev-{wish.variant.name.replace('_', '-')}"
    profile_id, actor = f"{provider.name}/{name}", Actor(ACTOR)
    profile = next((each for each in known if each.id == profile_id), None)
    answer = {}
    if profile is None:
        _require_fields(wish)
        answer = await accounts.profiles.create(actor, name, wish.variant.name, wish.public)
    elif not wish.public.items() <= profile.public_fields.items():
        answer = await accounts.profiles.rotate(actor, profile_id, wish.public)
    await accounts.bindings.bind(actor, names.DEFAULT, profile_id, replace=True)
    return answer.get("form_url")


async def repair(accounts: Accounts, profile_id: str) -> str | None:
    """For a profile with no usable secrets: a new link, or nothing when it needs none and was saved again."""
    return (await accounts.profiles.rotate(Actor(ACTOR), profile_id, {})).get("form_url")


def ways_to_begin(provider: Provider, command: str) -> str:
    """A command line for each variant, and what its fields mean."""
    lines = [f"  {command} {_flags(variant)}" for variant in provider.variants]
    hints = [f"  {each.name}: {each.hint}" for each in provider.fields if not each.secret]
    return "\n".join([*lines, *([""] if hints else []), *hints])


def _variant_with(provider: Provider, public_names: set[str]) -> Variant | None:
    fitting = [each for each in provider.variants if {f.name for f in each.public_fields} == public_names]
    return min(fitting, key=lambda variant: bool(variant.secret_fields), default=None)


def _require_fields(wish: Wish) -> None:
    if missing := [each for each in wish.variant.public_fields if each.name not in wish.public]:
        raise names.invalid(
            f"The variant {wish.variant.name} needs more fields.",
            "Add:" + "".join(f"\n  --field {each.name}=...   {each.hint}" for each in missing),
        )


def _flags(variant: Variant) -> str:
    public = [word for each in variant.public_fields for word in ("--field", f"{each.name}=...")]
    return shlex.join(["--variant", variant.name, *public])
