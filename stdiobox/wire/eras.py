"""MCP's two eras as a server sees them. Handshake callers `initialize`; stateless ones wrap each request."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from msgspec import Raw

from stdiobox import __version__
from stdiobox.wire import jsonrpc
from stdiobox.wire.jsonrpc import INVALID_PARAMS, Members, RpcError, encode

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSION = "2026-07-28"

RESERVED = "io.modelcontextprotocol/"
VERSION_KEY = RESERVED + "protocolVersion"
CAPABILITIES_KEY = RESERVED + "clientCapabilities"
CLIENT_INFO_KEY = RESERVED + "clientInfo"
SERVER_INFO_KEY = RESERVED + "serverInfo"

BOX_INFO = {"name": "stdio-box", "version": __version__}
# The list changes only with a restart, and it is the same for everyone behind the bearer.
LIST_TTL_MS = 60_000

_CAPABILITIES = {"tools": {"listChanged": False}}
_CACHING = {"ttlMs": LIST_TTL_MS, "cacheScope": "private"}
_COMPLETE = Raw(b'"complete"')
_BOX_INFO = Raw(encode(BOX_INFO))
_BOX_META = Raw(encode({SERVER_INFO_KEY: BOX_INFO}))


class Era(Enum):
    HANDSHAKE = "handshake"
    STATELESS = "stateless"


@dataclass(slots=True)
class Request:
    id: Raw
    method: str
    params: Members
    meta: Members
    era: Era

    @property
    def wants_progress(self) -> bool:
        return jsonrpc.is_id(self.meta.get("progressToken"))


def read_request(message: jsonrpc.Message, header_version: str | None = None) -> Request:
    """Open a request that has an id, tell its era, and check a stateless one's envelope."""
    if not jsonrpc.is_id(message.id):
        raise RpcError(jsonrpc.INVALID_REQUEST, "Invalid request: the id must be a string or a number.")
    params = jsonrpc.members(message.params)
    meta = None if params is None else jsonrpc.members(params.get("_meta"))
    if params is None or meta is None:
        raise RpcError(INVALID_PARAMS, "Invalid params: params and its _meta must be objects.")
    if VERSION_KEY not in meta and (header_version is None or header_version in HANDSHAKE_VERSIONS):
        return Request(message.id, message.method, params, meta, Era.HANDSHAKE)
    if VERSION_KEY not in meta or jsonrpc.first_byte(meta.get(CAPABILITIES_KEY, jsonrpc.NULL)) != b"{":
        raise RpcError(INVALID_PARAMS, f"Invalid params: _meta needs {VERSION_KEY} and {CAPABILITIES_KEY}.")
    return Request(message.id, message.method, params, meta, Era.STATELESS)


def check_version(request: Request) -> None:
    if request.era is Era.STATELESS:
        requested = jsonrpc.string(request.meta[VERSION_KEY])
        if requested != STATELESS_VERSION:
            data = {"supported": [STATELESS_VERSION], "requested": requested or ""}
            raise RpcError(jsonrpc.UNSUPPORTED_VERSION, "Unsupported protocol version.", data)


def read_tool_call(request: Request) -> tuple[str, bytes | None]:
    """The name and raw arguments of a `tools/call`."""
    name = jsonrpc.string(request.params.get("name"))
    arguments = request.params.get("arguments", jsonrpc.NULL)
    if name is None or jsonrpc.first_byte(arguments) not in (b"{", b"n"):
        raise RpcError(INVALID_PARAMS, "Invalid params: tools/call takes a name and an object of arguments.")
    return name, None if arguments == jsonrpc.NULL else bytes(arguments)


def progress_notification(request: Request, params: Members) -> bytes:
    """A child's progress under the caller's own token."""
    token = request.meta["progressToken"]
    return jsonrpc.notification("notifications/progress", {**params, "progressToken": token})


def tool_result(era: Era, result: bytes) -> bytes:
    """A result from a child of either era, as a caller of this era must get it."""
    found = jsonrpc.members(result) or {}
    if era is Era.STATELESS:
        meta = jsonrpc.members(found.get("_meta"))
        found["_meta"] = Raw(encode({**meta, SERVER_INFO_KEY: _BOX_INFO})) if meta else _BOX_META
        found["resultType"] = _COMPLETE
        return encode(found)
    # Handshake clients reject structured content that is not an object. Its schema is dropped as well.
    if "structuredContent" in found and jsonrpc.first_byte(found["structuredContent"]) != b"{":
        del found["structuredContent"]
        return encode(found)
    return result


class Listings:
    """The result of every request but `tools/call`, for one list of tools, encoded once."""

    def __init__(self, tools: Iterable[Mapping[str, Any]]) -> None:
        tools = list(tools)
        discovery = {"supportedVersions": [STATELESS_VERSION], "capabilities": _CAPABILITIES, **_CACHING}
        listing = {"tools": [_without(tool, "execution") for tool in tools], **_CACHING}
        self._results = {
            (Era.HANDSHAKE, "ping"): b"{}",
            (Era.HANDSHAKE, "tools/list"): encode({"tools": [_for_handshake(tool) for tool in tools]}),
            (Era.STATELESS, "server/discover"): tool_result(Era.STATELESS, encode(discovery)),
            (Era.STATELESS, "tools/list"): tool_result(Era.STATELESS, encode(listing)),
        }

    def result(self, request: Request) -> bytes:
        if request.era is Era.HANDSHAKE and request.method == "initialize":
            asked = jsonrpc.string(request.params.get("protocolVersion"))
            version = asked if asked in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[-1]
            return encode({"protocolVersion": version, "capabilities": _CAPABILITIES, "serverInfo": BOX_INFO})
        if (result := self._results.get((request.era, request.method))) is None:
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, "Method not found: this server offers tools only.")
        return result


def _for_handshake(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    schema = tool.get("outputSchema")
    return (
        tool
        if isinstance(schema, dict) and schema.get("type") == "object"
        else _without(tool, "outputSchema")
    )


def _without(tool: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return {name: value for name, value in tool.items() if name != key}
