"""What the HTTP transport must know of a JSON-RPC message, and the headers that mirror it. No I/O.

Messages are passed on as their own bytes, so that no number or key changes on the way.
"""

import json
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from stdiobox.wire.vocabulary import INVALID_REQUEST, NAMED_BY, PARSE_ERROR, VERSION_KEY

TOO_MANY_REQUESTS = -32000


_HEADER_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_PLAIN_VALUE = re.compile(r"(?!=\?base64\?.*\?=\Z)([!-~]([ -~]*[!-~])?)?")

# For one tool: the path of each argument that is mirrored, and the name after `Mcp-Param-`.
Mirrored = Mapping[tuple[str, ...], str]


class NotAMessage(Exception):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


@dataclass(frozen=True)
class Message:
    line: bytes
    fields: dict[str, Any]

    @property
    def id(self) -> str | int | float | None:
        return as_id(self.fields.get("id"))

    @property
    def method(self) -> str | None:
        method = self.fields.get("method")
        return method if isinstance(method, str) else None

    @property
    def is_request(self) -> bool:
        return self.method is not None and self.id is not None

    @property
    def stateless_version(self) -> str | None:
        version = self.at("params", "_meta", VERSION_KEY)
        return version if isinstance(version, str) else None

    def at(self, *path: str) -> Any:
        found: Any = self.fields
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def answers(self, request: "Message") -> bool:
        return request.is_request and "method" not in self.fields and self.id == request.id


def as_id(value: object) -> str | int | float | None:
    return value if isinstance(value, str | int | float) and not isinstance(value, bool) else None


def parse(data: bytes) -> Message:
    try:
        fields = json.loads(data.decode("utf-8-sig", "replace"), parse_int=_integer)
    except (ValueError, RecursionError):
        raise NotAMessage(PARSE_ERROR, "Parse error: the line is not JSON.") from None
    if not isinstance(fields, dict) or not fields.keys() & {"method", "result", "error"}:
        raise NotAMessage(INVALID_REQUEST, "Invalid request: send one JSON-RPC message a line.")
    # In valid JSON a line break can only be white space.
    return Message(data.replace(b"\r", b" ").replace(b"\n", b" ").strip(), fields)


def error(request_id: object, code: int, text: str) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": text}}).encode()


def stateless_headers(message: Message, mirrored: Mapping[str, Mirrored]) -> dict[str, str]:
    headers = {"MCP-Protocol-Version": message.stateless_version or "", "Mcp-Method": message.method or ""}
    name = message.at("params", NAMED_BY.get(message.method or "", ""))
    if message.method in NAMED_BY and isinstance(name, str):
        headers["Mcp-Name"] = name
        for path, suffix in (mirrored.get(name, {}) if message.method == "tools/call" else {}).items():
            value = message.at("params", "arguments", *path)
            if isinstance(value, str | int | float):
                headers[f"Mcp-Param-{suffix}"] = value if isinstance(value, str) else json.dumps(value)
    return {name: _header_value(value) for name, value in headers.items()}


def mirrored_arguments(listing: Message) -> dict[str, Mirrored]:
    """From the answer to `tools/list`: which arguments of which tool go into headers too."""
    tools = listing.at("result", "tools")
    return {
        tool["name"]: dict(_marked(tool.get("inputSchema")))
        for tool in (tools if isinstance(tools, list) else ())
        if isinstance(tool, dict) and isinstance(tool.get("name"), str)
    }


def _marked(schema: object) -> Iterator[tuple[tuple[str, ...], str]]:
    pending: list[tuple[tuple[str, ...], object]] = [((), schema)]
    while pending:
        path, node = pending.pop()
        if not isinstance(node, dict):
            continue
        if path and isinstance(suffix := node.get("x-mcp-header"), str) and _HEADER_TOKEN.fullmatch(suffix):
            yield path, suffix
        if isinstance(properties := node.get("properties"), dict):
            pending += [((*path, key), child) for key, child in properties.items()]


def _header_value(text: str) -> str:
    if _PLAIN_VALUE.fullmatch(text):
        return text
    return f"=?base64?{b64encode(text.encode('utf-8', 'replace')).decode()}?="


def _integer(digits: str) -> int | Decimal:
    # `int` refuses thousands of digits, and such a number is still JSON.
    try:
        return int(digits)
    except ValueError:
        return Decimal(digits)
