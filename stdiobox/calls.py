"""The one call path, for the door and for jobs: admit, route, permit, run, audit."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Raw, Struct

from stdiobox import logs
from stdiobox.accounts.health import HealthWatch
from stdiobox.accounts.policy import Rights
from stdiobox.accounts.router import Router, refusal_for, tool_refusal
from stdiobox.accounts.routing import Caller
from stdiobox.counters import Counters
from stdiobox.instances.load import Load
from stdiobox.instances.mcp_client import Progress, ToolCall
from stdiobox.instances.questions import Party, Questions, Round
from stdiobox.instances.supervisor import Supervisor
from stdiobox.instances.waiter import Waiter
from stdiobox.kinds.base import Kind
from stdiobox.provider.account import Account, Keyring
from stdiobox.provider.catalog import Catalog, Tool
from stdiobox.provider.descriptor import Provider
from stdiobox.refusals import Refusal
from stdiobox.secret import Secret
from stdiobox.store.audit_writer import AuditWriter
from stdiobox.store.records import AuditOutcome, AuditRow, Profile
from stdiobox.store.replay_guard import ReplayGuard
from stdiobox.store.sql import DiskFull, Outage
from stdiobox.wire import elicitation, eras, jsonrpc, results, uri_templates
from stdiobox.wire.unread import Reader

if TYPE_CHECKING:
    from stdiobox.kinds.cli.calls import JobRoot

IDENTITY_META_KEY = "keystone-mcp/identity"
MAX_SHOWN_TOOL_CHARS = 128
MAX_CAUSE_CHARS = 300

log = logs.get("calls")


class Assertion(Struct):
    """The door's signed identity, verified. It pays for one call."""

    token: Secret
    jti: str
    remember_until: float


class Identity(Struct):
    """Who calls, as an authenticator has found, and what comes with being them."""

    caller: Caller
    assertion: Assertion | None = None
    job: str | None = None
    # The published names that a job was given; none means all.
    tool_patterns: tuple[str, ...] = ()
    job_root: "JobRoot | None" = None
    # From the box's own policy. Behind the door, the door has decided.
    rights: Rights | None = None

    @property
    def sender(self) -> str:
        """Whose shares the call counts against. Jobs often have one subject, and each has its own."""
        return f"job\t{self.job}" if self.job else self.caller.sub

    def may_get_link(self, provider: str) -> bool:
        """A link in a refusal is all that `creds_connect` gives, so it takes the right to that tool."""
        return not self.job and not (self.rights and self.rights.refusal(provider, "creds_connect"))


class Call(Struct):
    """`target` is the published name of what the method acts on, or a resource's URI."""

    identity: Identity
    method: str
    target: str
    arguments: bytes | None = None
    meta: Mapping[str, Raw] = {}
    progress: Progress | None = None
    traceparent: str | None = None
    # From a caller who takes questions, or answers one.
    round: Round | None = None
    # Where the reply will wait until it is read.
    reader: Reader | None = None

    @property
    def size(self) -> int:
        answers = self.round and self.round.answers
        parts = len(self.target) + len(self.arguments or b"") + len(answers or b"")
        return parts + sum(map(len, self.meta.values())) if self.meta else parts

    @property
    def tool(self) -> str | None:
        """Ask this and not `target` whether a tool is meant: a prompt may have any name."""
        return self.target if self.method == eras.CALL_TOOL else None


class NotListed(Refusal):
    def __init__(self, call: Call) -> None:
        what, where = _LISTED_IN[call.method]
        super().__init__(
            "invalid_argument", f"This box has no {what} {_shown(call.target)}.", f"Use {where}."
        )


_LISTED_IN = {
    eras.CALL_TOOL: ("tool named", "a name from tools/list"),
    eras.GET_PROMPT: ("prompt named", "a name from prompts/list"),
    eras.READ_RESOURCE: ("resource", "a URI from resources/list, or one that fits resources/templates/list"),
    eras.COMPLETE: ("prompt or template", "one from prompts/list or resources/templates/list"),
}


class CallRecord(Struct):
    """What a call's audit row will say. A call that is cancelled leaves it as it is."""

    outcome: AuditOutcome = "error"
    code: str | None = "cancelled"
    # The store's, read when the call was admitted.
    revision: int | None = None
    profile: str | None = None
    edition: str | None = None
    tier: str | None = None
    reason: object = None
    # A refusal's words, where the caller may never see them: of an error, the door shows only the code.
    cause: str | None = None
    keyring: Keyring | None = None
    # The profile, if this call can tell something new about it.
    doubted: Profile | None = None
    # An account change writes its own row, in its own transaction.
    written: bool = False

    def raise_if_ended(self) -> None:
        """A call that failed because the vendor ended the account says that, not how the child took it."""
        if self.keyring and self.keyring.ending:
            raise self.keyring.ending from None


# A raw result, or a refusal that is fit for the caller.
Outcome = bytes | Refusal
# What an admitted call does. Raises Refusal.
Work = Callable[[Call, CallRecord], Awaitable[bytes]]


@dataclass(frozen=True)
class CallPath:
    provider: Provider
    kind: Kind
    catalog: Catalog
    router: Router
    supervisor: Supervisor
    replay_guard: ReplayGuard
    audit_writer: AuditWriter
    counters: Counters
    sub_hash: Callable[[str], str]
    questions: Questions
    load: Load
    health: HealthWatch
    # In a box of several, a row without a profile has to say whose it is.
    names_provider: bool = False

    async def run(self, call: Call, work: Work | None = None) -> Outcome:
        """Without `work`, the account's child is asked. Other work that needs an account calls `permit`."""
        record, began = CallRecord(), time.perf_counter()
        try:
            record.revision = await self._admit(call)
            if call.identity.rights is not None:
                self._enforce(call.identity.rights, call)
            if work is not None:
                # It may need no account, but a subject that is blocked gets nothing at all.
                await self.router.look_up(call.identity.caller, record.revision)
            with self.load.of_caller(call.identity.sender, call.size):
                try:
                    result = await (work or self._ask_child)(call, record)
                except Refusal:
                    record.raise_if_ended()
                    raise
            if failed := results.is_error(result):
                record.raise_if_ended()
            record.outcome, record.code = "error" if failed else "ok", None
            if elicitation.is_input_required(result):
                record.reason = elicitation.INPUT_REQUIRED
            return await self._advised(call, record, result) if record.doubted else result
        except Refusal as refusal:
            # A frame that holds its own exception would keep the arguments until the next collection.
            refusal.__traceback__ = refusal.__context__ = None
            told = for_callers(refusal)
            record.outcome = "error" if told.failed else "refused"
            record.code, record.reason = told.code, told.extra.get("reason")
            record.cause = told.message[:MAX_CAUSE_CHARS] if call.tool is None else None
            is_telling = record.doubted and self.kind.casts_doubt(told)
            return await self._advised(call, record, told) if is_telling else told
        except Exception:
            record.code = "internal_error"
            raise
        finally:
            self.counters.count_call(record.outcome, record.code)
            # Anyone with the bearer can cause a rejected identity, so it leaves no row and no log line.
            if record.code != "identity_rejected":
                self._audit(call, record, time.perf_counter() - began)

    async def permit(self, call: Call, record: CallRecord) -> tuple[Account, Tool]:
        """Decide whether the call may run, and as which account. Raises Refusal."""
        if (tool := self.catalog.find(call.method, call.target)) is None:
            raise NotListed(call)
        if refusal := tool_refusal(self.provider, tool, call.identity.tool_patterns):
            raise refusal.copy()
        assert record.revision is not None
        found = await self.router.look_up(call.identity.caller, record.revision)
        if found.choice:
            record.profile, record.tier = found.choice.profile, found.choice.tier
        if found.route is None:
            raise refusal_for(self.provider, found.choice)
        # A copy, because an exception that a frame holds makes a cycle, which would keep the arguments alive.
        if refusal := tool_refusal(self.provider, tool, account=found.route.account):
            raise refusal.copy()
        record.edition, record.keyring = found.route.account.edition, found.route.account.keyring
        # A rejected login is to a held CLI what a 401 is to the shield.
        if found.profile and (self.kind.has_login or not found.profile.last_check.ok):
            record.doubted = found.profile
        await record.keyring.renew()
        return found.route.account, tool

    def waiter(self, call: Call, record: CallRecord) -> Waiter:
        return Waiter(call.identity.sender, partial(self.permit_again, call, record), call.reader)

    async def permit_again(self, call: Call, record: CallRecord) -> Account:
        """For a call that has waited: its binding may have changed since."""
        record.revision = await self.replay_guard.revision()
        record.profile = record.tier = None
        return (await self.permit(call, record))[0]

    async def _advised(self, call: Call, record: CallRecord, outcome: Outcome) -> Outcome:
        assert record.doubted is not None
        person = call.identity.caller if call.identity.may_get_link(self.provider.name) else None
        advice = await self.health.after_call(record.doubted, person, failed=record.outcome != "ok")
        if advice is None:
            return outcome
        if isinstance(outcome, bytes):
            return results.with_note(outcome, advice.text)
        outcome.hint = f"{advice.text} {outcome.hint}"
        outcome.extra = outcome.extra | ({"connect_url": advice.connect_url} if advice.connect_url else {})
        return outcome

    def _enforce(self, rights: Rights, call: Call) -> None:
        listed = self.catalog.find(call.method, call.target)
        if refusal := rights.refusal(self.provider.name, listed.name if listed else _shown(call.target)):
            raise refusal.copy()
        if call.method == eras.READ_RESOURCE and listed and listed.uri != call.target:
            # The server may take the URI for any template that fits, so a wide one must not get round `deny`.
            for each in self.catalog.extras.templates:
                refusal = rights.prohibition(self.provider.name, each["name"])
                if refusal and uri_templates.fits(each["uriTemplate"], call.target):
                    raise refusal.copy()

    async def _admit(self, call: Call) -> int:
        assertion, round = call.identity.assertion, call.round
        if assertion is not None and not (round and self.questions.was_paid_by(round, assertion.jti)):
            try:
                subject = call.identity.caller.sub
                return await self.replay_guard.spend(assertion.jti, assertion.remember_until, subject)
            except Refusal as refusal:
                # The door repeats its assertion with an answer, so "replayed" alone would hide the cause.
                if refusal.code == "identity_rejected" and round and (fault := self.questions.fault(round)):
                    raise Refusal(refusal.code, f"{fault.message} {refusal.message}", fault.hint) from None
                raise
        self.audit_writer.check_room()
        return await self.replay_guard.revision()

    async def _ask_child(self, call: Call, record: CallRecord) -> bytes:
        account, tool = await self.permit(call, record)
        meta = dict(call.meta)
        meta.pop(IDENTITY_META_KEY, None)
        if call.traceparent:
            meta["traceparent"] = Raw(jsonrpc.encode(call.traceparent))
        if self.provider.identity_to_child and call.identity.assertion is not None:
            meta[IDENTITY_META_KEY] = Raw(jsonrpc.encode(call.identity.assertion.token.reveal()))

        waiter = self.waiter(call, record)

        def send(name: str, arguments: bytes | None) -> Awaitable[bytes]:
            progress = call.progress if self.provider.progress else None
            asked = ToolCall(name, arguments, meta, progress, call.method)
            if call.round is None or not self.provider.elicitation:
                return self.supervisor.call(account, asked, waiter)
            to_child = partial(self.supervisor.call, account, waiter=waiter)
            return self.questions.run(call.round, _party(call.identity, record, to_child), asked)

        with self.load.of_account(account.profile, call.size):
            if call.method != eras.CALL_TOOL:
                return await send(call.target, call.arguments)
            return await self.kind.call(send, tool.child_name, call.arguments, call.identity.job_root)

    def _audit(self, call: Call, record: CallRecord, seconds: float) -> None:
        identity, tool, milliseconds = call.identity, _shown(call.target), round(seconds * 1000)
        detail: dict[str, object] = {"job": identity.job} if identity.job else {}
        if self.names_provider and record.profile is None:
            detail["provider"] = self.provider.name
        if record.reason:
            detail["reason"] = record.reason
        if call.method != eras.CALL_TOOL:
            detail |= {"method": call.method, **({"cause": record.cause} if record.cause else {})}
        row = AuditRow(
            "refusal" if record.outcome == "refused" else "call",
            record.outcome,
            sub=identity.caller.sub,
            jti=identity.assertion.jti if identity.assertion else None,
            tool=tool,
            profile_id=record.profile,
            tier=record.tier,
            code=record.code,
            duration_ms=milliseconds,
            detail=detail or None,
        )
        # What is left of a full queue is for the calls that were admitted.
        if record.written or (record.revision is None and not self.audit_writer.has_room):
            self.audit_writer.announce(row)
        else:
            self.audit_writer.record(row)
        log.info(
            "call",
            tool=tool,
            sub_hash=self.sub_hash(identity.caller.sub),
            profile=record.profile,
            outcome=record.outcome,
            code=record.code,
            duration_ms=milliseconds,
            **detail,
            **({"traceparent": call.traceparent} if call.traceparent else {}),
        )


def _party(identity: Identity, record: CallRecord, send: Callable[[ToolCall], Awaitable[bytes]]) -> Party:
    # A job's id may be given out again; its root is one object for each attachment.
    caller = identity.caller.sub, identity.caller.sub_type, identity.job, identity.job_root
    jti = identity.assertion.jti if identity.assertion else None
    return Party(caller, lambda: (record.profile, record.edition), jti, send)


def for_callers(refusal: Refusal) -> Refusal:
    """A server's stderr and the store's troubles are the operator's, and go to the log."""
    if not refusal.is_store_fault:
        told = refusal.copy()
        told.stderr_tail = None
        return told
    if isinstance(refusal, Outage):
        message, hint = refusal.message, refusal.hint
    else:
        log.error(refusal.code, message=refusal.message, hint=refusal.hint)
        message, hint = "The box cannot use its store just now.", "Try again shortly. The box's log says why."
    if isinstance(refusal, DiskFull):
        message, hint = "The store is unavailable: its disk is full.", "Ask the operator to make room."
    return Refusal("not_available", message, hint, retryable=refusal.code == "store_unavailable")


def _shown(target: str) -> str:
    short = target[:MAX_SHOWN_TOOL_CHARS]
    return short if short.isprintable() else ascii(short)
