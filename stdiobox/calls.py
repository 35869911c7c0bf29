"""The one call path, for the door and for jobs: admit, route, permit, run, audit."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from msgspec import Raw

from stdiobox import logs
from stdiobox.accounts.router import Router, permit
from stdiobox.accounts.routing import Caller
from stdiobox.counters import Counters
from stdiobox.instances.instance import ChildError
from stdiobox.instances.mcp_client import Progress, ToolCall
from stdiobox.instances.supervisor import Supervisor
from stdiobox.provider.account import Account
from stdiobox.provider.catalog import Catalog, Tool
from stdiobox.provider.descriptor import Provider
from stdiobox.provider.held import CliServer
from stdiobox.refusals import Refusal
from stdiobox.secret import Secret
from stdiobox.store.audit_writer import AuditWriter
from stdiobox.store.records import AuditOutcome, AuditRow
from stdiobox.store.replay_guard import ReplayGuard
from stdiobox.wire import jsonrpc, results
from stdiobox.wire.eras import Era

if TYPE_CHECKING:
    from stdiobox.kinds.cli.calls import JobRoot

IDENTITY_META_KEY = "keystone-mcp/identity"
MAX_SHOWN_TOOL_CHARS = 128

log = logs.get("calls")


@dataclass(slots=True)
class Assertion:
    """The door's signed identity, verified. It pays for one call."""

    token: Secret
    jti: str
    remember_until: float


@dataclass(slots=True)
class Call:
    caller: Caller
    tool: str
    arguments: bytes | None = None
    meta: Mapping[str, Raw] = field(default_factory=dict)
    assertion: Assertion | None = None
    progress: Progress | None = None
    era: Era = Era.HANDSHAKE
    traceparent: str | None = None
    job: str | None = None
    # The published names that the job was given; none means all.
    tool_patterns: tuple[str, ...] = ()
    job_root: "JobRoot | None" = None


@dataclass(slots=True)
class CallRecord:
    """What a call's audit row will say. A call that is cancelled leaves it as it is."""

    outcome: AuditOutcome = "error"
    code: str | None = "cancelled"
    profile: str | None = None
    tier: str | None = None
    reason: object = None
    # An account change writes its own row, in its own transaction.
    written: bool = False

    def answered(self, *, is_error: bool) -> None:
        self.outcome, self.code = "error" if is_error else "ok", None

    def refused(self, refusal: Refusal) -> None:
        # Without a time to retry, `instance_unavailable` is a child that was lost in mid-call.
        lost = refusal.code == "instance_unavailable" and "retry_after_seconds" not in refusal.extra
        self.outcome = "error" if lost or refusal.code.startswith("upstream_") else "refused"
        self.code, self.reason = refusal.code, refusal.extra.get("reason")


# Runs a permitted call in place of the account's child.
Perform = Callable[[Account, Tool], Awaitable[bytes]]
# Answers a call that needs no account.
OwnTool = Callable[[Call, CallRecord], Awaitable[bytes]]


@dataclass(frozen=True)
class CallPath:
    provider: Provider
    catalog: Catalog
    router: Router
    supervisor: Supervisor
    replay_guard: ReplayGuard
    audit_writer: AuditWriter
    counters: Counters
    sub_hash: Callable[[str], str]

    async def run(self, call: Call, perform: Perform | None = None, own_tool: OwnTool | None = None) -> bytes:
        """The raw result; a refusal is a result too. Raises RpcError only for a child's -32021."""
        record, began = CallRecord(), time.perf_counter()
        try:
            revision = await self._admit(call)
            if own_tool is not None:
                result = await own_tool(call, record)
            else:
                account, tool = await self._permit(call, record, revision)
                result = await (perform(account, tool) if perform else self._ask_child(call, account, tool))
            record.answered(is_error=results.is_error(result))
            return result
        except Refusal as refusal:
            record.refused(told := for_callers(refusal))
            if isinstance(told, ChildError) and told.lacks_capability and call.era is Era.STATELESS:
                raise told.error from None
            return results.refusal(told)
        except Exception:
            record.code = "internal_error"
            raise
        finally:
            self.counters.count_call(record.outcome, record.code)
            # Anyone with the bearer can cause a rejected identity, so it leaves no row and no log line.
            if record.code != "identity_rejected":
                self._record(call, record, time.perf_counter() - began)

    async def _permit(self, call: Call, record: CallRecord, revision: int) -> tuple[Account, Tool]:
        """Decide whether the call may run, and as which account. Raises Refusal."""
        if (tool := self.catalog.tools.get(call.tool)) is None:
            raise Refusal(
                "invalid_argument",
                f"This box has no tool named {_shown(call.tool)}.",
                "Use a name from tools/list.",
            )
        if call.tool_patterns and not any(fnmatchcase(tool.name, each) for each in call.tool_patterns):
            raise Refusal(
                "tool_not_in_profile",
                f"This job was not given {tool.name}.",
                "Ask the operator to attach the job with that tool.",
            )
        try:
            route = await self.router.route(call.caller, revision)
        except Refusal as refusal:
            record.profile, record.tier = (
                _text(refusal.extra.get("profile")),
                _text(refusal.extra.get("tier")),
            )
            raise
        record.profile, record.tier = route.profile, route.tier
        permit(self.provider, route.account, tool)
        return route.account, tool

    async def _admit(self, call: Call) -> int:
        if call.assertion is not None:
            return await self.replay_guard.spend(call.assertion.jti, call.assertion.remember_until)
        self.audit_writer.check_room()
        return await self.replay_guard.revision()

    async def _ask_child(self, call: Call, account: Account, tool: Tool) -> bytes:
        meta = {key: value for key, value in call.meta.items() if key != IDENTITY_META_KEY}
        if call.traceparent:
            meta["traceparent"] = Raw(jsonrpc.encode(call.traceparent))
        if self.provider.identity_to_child and call.assertion is not None:
            meta[IDENTITY_META_KEY] = Raw(jsonrpc.encode(call.assertion.token.reveal()))

        def send(arguments: bytes | None) -> Awaitable[bytes]:
            return self.supervisor.call(account, ToolCall(tool.child_name, arguments, meta, call.progress))

        if not isinstance(server := self.provider.server, CliServer):
            return await send(call.arguments)
        from stdiobox.kinds.cli.calls import call_operation

        return await call_operation(server, tool.child_name, call.arguments, call.job_root, send)

    def _record(self, call: Call, record: CallRecord, seconds: float) -> None:
        tool, milliseconds = _shown(call.tool), round(seconds * 1000)
        detail: dict[str, object] = {"job": call.job} if call.job else {}
        if record.reason:
            detail["reason"] = record.reason
        row = AuditRow(
            "refusal" if record.outcome == "refused" else "call",
            record.outcome,
            sub=call.caller.sub,
            jti=call.assertion.jti if call.assertion else None,
            tool=tool,
            profile_id=record.profile,
            tier=record.tier,
            code=record.code,
            duration_ms=milliseconds,
            detail=detail or None,
        )
        if record.written:
            for observe in self.audit_writer.observers:
                observe(row)
        else:
            self.audit_writer.record(row)
        if call.traceparent:
            detail = {**detail, "traceparent": call.traceparent}
        log.info(
            "call",
            tool=tool,
            sub_hash=self.sub_hash(call.caller.sub),
            profile=record.profile,
            outcome=record.outcome,
            code=record.code,
            duration_ms=milliseconds,
            **detail,
        )


def for_callers(refusal: Refusal) -> Refusal:
    """The store's troubles are the operator's; a caller needs to know only that it may try again."""
    if not refusal.code.startswith("store_"):
        return refusal
    return Refusal(
        "not_available", refusal.message, refusal.hint, retryable=refusal.code == "store_unavailable"
    )


def _shown(tool: str) -> str:
    short = tool[:MAX_SHOWN_TOOL_CHARS]
    return short if short.isprintable() else ascii(short)


def _text(value: object) -> str | None:
    return None if value is None else str(value)
