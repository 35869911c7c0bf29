"""Trying a saved account in a running box: `creds_check`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stdiobox.accounts import checks, ownership
from stdiobox.accounts.checks import Finding, Outcome, Verdict, run_checks
from stdiobox.accounts.context import AccountStore, Actor
from stdiobox.accounts.health import remember, stored_account
from stdiobox.provider.account import Account
from stdiobox.provider.descriptor import ToolCheck
from stdiobox.refusals import Refusal

if TYPE_CHECKING:
    from stdiobox.instances.supervisor import Supervisor

_INSTANCE_KEYS = ("state", "slot", "generation", "tools")
# These say that the box is full or cannot refresh just now, and nothing about the account.
_NOT_THE_ACCOUNT = ("instances_exhausted", "instance_busy", "oauth_unavailable", "oauth_failed")
_READ_THE_TAIL = "stderr_tail has the server's last words. If a value is wrong,"


async def check_profile(context: AccountStore, actor: Actor, profile_id: str) -> dict[str, Any]:
    """Run the checks and start the instance. Their failure is an answer, not a refusal."""
    account = await stored_account(context, profile_id)
    probe = _Probe(context.running_supervisor(), account)
    checks = await run_checks(context.outbound, account, probe.call_tool)
    if checks.outcome is not Outcome.REJECTED:
        await probe.start()
    # A server that asks its vendor as it starts cannot start while that is in trouble.
    is_excused = probe.failure and checks.worst.vendor_in_trouble
    verdict = checks if is_excused else Verdict((*checks.findings, probe.finding()))
    await context.change(actor, lambda change: remember(change, account, verdict))
    answer: dict[str, Any] = {
        "profile": profile_id,
        "ok": verdict.outcome is Outcome.OK,
        "identity": verdict.identity,
        "checks": [_finding_json(each) for each in checks.findings],
        "instance": probe.instance,
    }
    if probe.failure:
        # A caller's hint sends them to creds_check, which is where this answer comes from.
        mend = (
            "its owner connects again" if ownership.is_personal_id(profile_id) else "use creds_profile_rotate"
        )
        cure = {"hint": f"{_READ_THE_TAIL} {mend}."} if probe.failure.stderr_tail else {}
        answer["error"] = probe.failure.as_json() | cure
    return answer


class _Probe:
    """Starts the profile's instance once, when a tool check or the end of the checks needs it."""

    def __init__(self, supervisor: Supervisor, account: Account) -> None:
        self._supervisor = supervisor
        self._account = account
        self.instance: dict[str, object] | None = None
        self.failure: Refusal | None = None

    async def start(self) -> None:
        if self.instance or self.failure:
            return
        try:
            view = await self._supervisor.probe(self._account)
            self.instance = {key: getattr(view, key) for key in _INSTANCE_KEYS}
        except Refusal as refusal:
            self.failure = refusal

    async def call_tool(self, check: ToolCheck) -> bytes:
        await self.start()
        if self.failure:
            raise self.failure
        return await checks.call_serving(self._supervisor, self._account, check)

    def finding(self) -> Finding:
        if self.failure is None:
            return Finding(Outcome.OK)
        return Finding(Outcome.UNREACHABLE if self.failure.code in _NOT_THE_ACCOUNT else Outcome.REJECTED)


def _finding_json(finding: Finding) -> dict[str, object]:
    why = {"reason": finding.reason} if finding.reason else {}
    return {"ok": finding.outcome.ok, "http_status": finding.http_status, **why}
