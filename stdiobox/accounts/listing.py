"""The list of profiles. Rows are built in the store's thread, so that a long list holds up no call."""

from collections import defaultdict
from typing import Any

from stdiobox.accounts import fields
from stdiobox.accounts.context import Context
from stdiobox.refusals import Refusal
from stdiobox.store.records import Profile
from stdiobox.store.transaction import Transaction

_INSTANCE_KEYS = ("state", "slot", "started_at", "last_call_at", "restarts")


class Listing:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def for_chat(self, provider: str | None = None) -> dict[str, Any]:
        served = self._context.provider.name
        if provider not in (None, served):
            message = f"This box has no provider {fields.shown([provider or ''])}."
            raise Refusal("unknown_provider", message, f"It serves only {served}; leave the argument out.")
        rows = await self._context.read(self._chat_rows)
        if supervisor := self._context.supervisor:
            for row in rows:
                if view := supervisor.view(row["id"]):
                    row["instance"] = {key: getattr(view, key) for key in _INSTANCE_KEYS}
        return {"profiles": rows}

    async def for_operator(self) -> dict[str, Any]:
        """The columns of the store's table."""
        provider = self._context.provider.name
        rows = await self._context.read(lambda tx: [_columns(each) for each in tx.profiles.all(provider)])
        return {"profiles": rows}

    def _chat_rows(self, tx: Transaction) -> list[dict[str, Any]]:
        provider = self._context.provider.name
        subjects = defaultdict(list)
        for binding in tx.bindings.all(provider):
            subjects[binding.profile_id].append(binding.subject)
        return [
            _common(each)
            | {"last_check": last_check_json(each), "bindings": subjects[each.id], "instance": None}
            for each in tx.profiles.all(provider)
        ]


def last_check_json(profile: Profile) -> dict[str, object]:
    check = profile.last_check
    return {"at": check.at, "ok": check.ok, "identity": check.identity}


def _columns(profile: Profile) -> dict[str, object]:
    checked = {f"last_check_{key}": value for key, value in last_check_json(profile).items()}
    return _common(profile) | {"name": profile.name, "version": profile.version} | checked


def _common(profile: Profile) -> dict[str, object]:
    return {
        "id": profile.id,
        "provider": profile.provider,
        "variant": profile.variant,
        "description": profile.description,
        "state": profile.state.value,
        "public_fields": profile.public_fields,
        "created_at": profile.created_at,
        "created_by": profile.created_by,
        "rotated_at": profile.rotated_at,
        "rotated_by": profile.rotated_by,
        "managed_by": profile.managed_by,
    }
