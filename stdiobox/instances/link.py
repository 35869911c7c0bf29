"""MCP toward a child, in whichever era the child speaks."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import trio
from msgspec import Raw

from stdiobox.instances.peer import Peer, Progress
from stdiobox.refusals import Refusal
from stdiobox.wire import eras, exact, jsonrpc
from stdiobox.wire.jsonrpc import Members, RpcError, encode

MAX_STATE_ROUNDS = 10
STATE_ROUND_SECONDS = 0.05
MAX_TOOL_PAGES = 10_000

_ENVELOPE = {
    eras.VERSION_KEY: eras.STATELESS_VERSION,
    eras.CAPABILITIES_KEY: {},
    eras.CLIENT_INFO_KEY: eras.BOX_INFO,
}


@dataclass(slots=True)
class ToolCall:
    """`name` is the child's own. `meta` is the caller's `_meta`, of either era."""

    name: str
    arguments: bytes | None = None
    meta: Mapping[str, Raw] = field(default_factory=dict)
    progress: Progress | None = None


class Link(Peer):
    era = eras.Era.HANDSHAKE
    # The child's answer to the handshake, unmasked.
    greeting = b"{}"

    async def handshake(self) -> None:
        # `initialize` goes first: some servers fix their era on the first request, and others hate a probe.
        opening = {
            "protocolVersion": eras.HANDSHAKE_VERSIONS[-1],
            "capabilities": {},
            "clientInfo": eras.BOX_INFO,
        }
        try:
            self.greeting = await self.request("initialize", encode(opening))
        except RpcError as refused:
            self.era = eras.Era.STATELESS
            try:
                self.greeting = await self.request("server/discover", self._params({}))
            except RpcError:
                raise refused from None
        else:
            self.notify("notifications/initialized", {})

    async def ping(self) -> None:
        with suppress(RpcError):
            await self.request(
                "ping" if self.era is eras.Era.HANDSHAKE else "server/discover", self._params({})
            )

    async def call_tool(self, call: ToolCall, progress: Progress | None, deadline: float) -> bytes:
        """The raw, unmasked result. `progress` stands in for the call's own."""
        params: dict[str, object] = {"name": call.name, "arguments": Raw(call.arguments or b"{}")}
        meta: dict[str, object] = {
            key: value
            for key, value in call.meta.items()
            if key != "progressToken" and not key.startswith(eras.RESERVED)
        }
        for round in range(MAX_STATE_ROUNDS):
            id = self.next_id()
            if progress is not None:
                meta["progressToken"] = id
            result = await self.exchange(id, "tools/call", self._params(params, meta), progress, deadline)
            found = _tool_result(result)
            kind = jsonrpc.string(found.get("resultType")) or "complete"
            if kind != "input_required":
                if kind != "complete" and "content" not in found:
                    raise _unusable("has a resultType that the box does not know")
                return result
            if jsonrpc.members(found.get("inputRequests")) or "requestState" not in found:
                raise _unusable("asks for input from the caller, which the box cannot give")
            params["requestState"] = found["requestState"]
            await trio.sleep(STATE_ROUND_SECONDS * round)
        raise _unusable(f"was still not complete after {MAX_STATE_ROUNDS} rounds")

    async def list_tools(self) -> list[dict[str, Any]]:
        """Every page. Raises Refusal."""
        tools: list[dict[str, Any]] = []
        cursors: set[str] = set()
        params: dict[str, object] = {}
        size = 0
        while len(cursors) < MAX_TOOL_PAGES and size <= self._max_line_bytes:
            try:
                raw = await self.request("tools/list", self._params(params))
            except RpcError as error:
                raise _unusable(f"to tools/list is the error {error.code}") from None
            listed, cursor = _tool_page(raw)
            tools += listed
            size += len(raw)
            if not cursor:
                return tools
            if cursor in cursors:
                raise _unusable("to tools/list repeats a cursor")
            cursors.add(cursor)
            params = {"cursor": cursor}
        raise _unusable(f"to tools/list passes {MAX_TOOL_PAGES} pages or {self._max_line_bytes} bytes")

    def _params(self, params: dict[str, object], meta: dict[str, object] | None = None) -> bytes:
        if self.era is eras.Era.STATELESS:
            meta = {**(meta or {}), **_ENVELOPE}
        return encode({**params, "_meta": meta} if meta else params)


def _tool_result(raw: bytes) -> Members:
    found = jsonrpc.members(raw) if raw.startswith(b"{") else None
    if found is None or ("content" in found and jsonrpc.first_byte(found["content"]) != b"["):
        raise _unusable("is not a tool result")
    return found


def _tool_page(raw: bytes) -> tuple[list[dict[str, Any]], str | None]:
    with suppress(ValueError):
        match page := exact.loads(raw):
            case {"tools": list(tools)} if all(
                isinstance(t, dict) and isinstance(t.get("name"), str) for t in tools
            ):
                if isinstance(cursor := page.get("nextCursor"), str | None):
                    return tools, cursor
    raise _unusable("to tools/list is not a list of named tools")


def _unusable(fault: str) -> Refusal:
    return Refusal(
        "upstream_error",
        f"The server's answer {fault}.",
        "This is the server's doing; tell the box's operator.",
    )
