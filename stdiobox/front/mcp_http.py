"""`/mcp`: the endpoint that the Keystone door calls. Both eras, no sessions, JSON or SSE."""

import re
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import msgspec

from stdiobox.calls import Call, CallPath, CallRecord
from stdiobox.counters import Counters
from stdiobox.front.auth import keystone
from stdiobox.front.auth.gate import Gate
from stdiobox.front.creds_tools import DEFINITIONS, NAMES, CredsTools
from stdiobox.provider.catalog import Catalog
from stdiobox.refusals import Refusal
from stdiobox.settings import Settings
from stdiobox.wire import eras, jsonrpc, mcp_headers, repair, results, sse
from stdiobox.wire.eras import Era, Request
from stdiobox.wire.http import JSON, Exchange, HttpError
from stdiobox.wire.jsonrpc import MAX_BATCH_MESSAGES, Members, RpcError

# The last revision that allows arrays, and the one meant when there is no version header.
BATCH_VERSION = "2025-03-26"

EVENT_STREAM = (
    ("Content-Type", "text/event-stream"),
    ("Cache-Control", "no-cache"),
    ("X-Accel-Buffering", "no"),
)

Run = Callable[[Call], Awaitable[bytes]]

_ONLY_EVENTS = {"text/event-stream"}
_RULED_OUT = re.compile(r"\bq=0(\.0*)?(;|$)")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Door:
    def __init__(self, settings: Settings, catalog: Catalog, counters: Counters, run: Run) -> None:
        self._counters = counters
        self._run = run
        self._gate = Gate(settings)
        self._verifier = keystone.Verifier(settings)
        self._max_body_bytes = settings.max_message_bytes
        tools = catalog.tools.values()
        self._answers = eras.Listings([*(tool.definition for tool in tools), *DEFINITIONS])
        self._mirrors = {
            tool.name: tuple(mcp_headers.declared(tool.definition.get("inputSchema"))) for tool in tools
        }

    async def handle(self, exchange: Exchange) -> None:
        if denial := self._gate.denial(exchange.headers):
            self._counters.refusals_total[denial.code] += 1
            await exchange.reply(denial.status, denial.body, denial.headers)
            return
        if exchange.method != "POST":
            await exchange.reply(405, b'{"error":"method_not_allowed"}', (*JSON, ("Allow", "POST")))
            return
        _check_media_type(exchange.headers)
        body = await exchange.body(self._max_body_bytes)
        try:
            body = repair.from_caller(body)
            if body.lstrip().startswith(b"["):
                status, answer = await self._answer_batch(exchange, body)
            else:
                status, answer = await self._answer(exchange, jsonrpc.decode(body), may_stream=True)
        except RpcError as error:
            status, answer = 400, jsonrpc.error_response(error.id, error)
        only_events = _accepted(exchange.headers.get("accept", "")) == _ONLY_EVENTS
        if only_events and status == 200 and not exchange.streaming:
            await exchange.begin(200, EVENT_STREAM)
        if exchange.streaming:
            await exchange.end(sse.encode(answer))
        else:
            await exchange.reply(status, answer, JSON if answer else ())

    async def _answer_batch(self, exchange: Exchange, body: bytes) -> tuple[int, bytes]:
        if (items := jsonrpc.batch(body)) is None:
            raise RpcError(jsonrpc.PARSE_ERROR, "Parse error: the message is not JSON.")
        version = exchange.headers.get("mcp-protocol-version", BATCH_VERSION)
        if version != BATCH_VERSION or not 0 < len(items) <= MAX_BATCH_MESSAGES:
            raise RpcError(
                jsonrpc.INVALID_REQUEST,
                f"Invalid request: arrays need MCP {BATCH_VERSION} and 1 to {MAX_BATCH_MESSAGES} messages.",
            )
        answers = []
        for item in items:
            try:
                answers.append((await self._answer(exchange, jsonrpc.decode(item), may_stream=False))[1])
            except RpcError as error:
                answers.append(jsonrpc.error_response(error.id, error))
        return (200, b"[%b]" % b",".join(filter(None, answers))) if any(answers) else (202, b"")

    async def _answer(
        self, exchange: Exchange, message: jsonrpc.Message, *, may_stream: bool
    ) -> tuple[int, bytes]:
        # That includes `notifications/cancelled`: without sessions its id could be anyone's.
        if not (message.id and message.method):
            return 202, b""
        request = None
        try:
            request = eras.read_request(message, exchange.headers.get("mcp-protocol-version"))
            if request.era is Era.STATELESS:
                mcp_headers.check(request, exchange.headers, self._mirrors)
                eras.check_version(request)
            if request.method == "tools/call":
                result = eras.tool_result(request.era, await self._call(exchange, request, may_stream))
            else:
                result = self._answers.result(request)
            return 200, jsonrpc.response(request.id, result)
        except RpcError as error:
            id = jsonrpc.NULL if error.code == jsonrpc.INVALID_REQUEST else message.id
            return _status(request, error), jsonrpc.error_response(id, error)

    async def _call(self, exchange: Exchange, request: Request, may_stream: bool) -> bytes:
        headers = exchange.headers
        tool, arguments = eras.read_tool_call(request)
        try:
            caller, assertion = self._verifier.verify(headers.get(keystone.HEADER), tool, time.time())
        except Refusal as refusal:
            self._counters.count_call("refused", refusal.code)
            return results.refusal(refusal)
        call = Call(caller, tool, arguments, request.meta, assertion, era=request.era)
        call.traceparent = _traceparent(request, headers)
        if may_stream and request.wants_progress and _accepted(headers.get("accept", "")) >= _ONLY_EVENTS:
            call.progress = partial(_report_progress, exchange, request)
        # An account change is never given up half-way, and a handshake caller's hang-up is no cancellation.
        if request.era is Era.HANDSHAKE or tool in NAMES:
            return await self._run(call)
        with exchange.cancel_on_hangup():
            return await self._run(call)


def with_own_tools(calls: CallPath, creds: CredsTools) -> Run:
    """The call path as the door has it. Jobs never get the `creds_*` tools."""

    async def run_own_tool(call: Call, record: CallRecord) -> bytes:
        try:
            arguments: dict[str, Any] = msgspec.json.decode(call.arguments or b"{}")
        except ValueError:
            raise Refusal("invalid_argument", "A number is out of range.", "Use a small one.") from None
        answer = await creds.run(
            call.tool, arguments, call.caller, call.assertion.jti if call.assertion else None
        )
        record.written = answer.audited
        return results.success(answer.result)

    return lambda call: calls.run(call, own_tool=run_own_tool if call.tool in NAMES else None)


def _report_progress(exchange: Exchange, request: Request, params: Members) -> None:
    exchange.send_or_drop(sse.encode(eras.progress_notification(request, params)), EVENT_STREAM)


def _status(request: Request | None, error: RpcError) -> int:
    if request is not None and request.era is Era.HANDSHAKE:
        return 200
    return 404 if error.code == jsonrpc.METHOD_NOT_FOUND else 400


def _check_media_type(headers: Mapping[str, str]) -> None:
    media_type = headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if media_type != "application/json" or headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "Send uncompressed JSON with Content-Type: application/json.")


@lru_cache(maxsize=16)
def _accepted(accept: str) -> frozenset[str]:
    """The media types of an Accept header, less those that it rules out with `q=0`."""
    ranges = (each.replace(" ", "").partition(";") for each in accept.lower().split(","))
    return frozenset(name for name, _, parameters in ranges if not _RULED_OUT.search(parameters))


def _traceparent(request: Request, headers: Mapping[str, str]) -> str | None:
    value = jsonrpc.string(request.meta.get("traceparent")) or headers.get("traceparent")
    return value if value and _TRACEPARENT.fullmatch(value) else None
