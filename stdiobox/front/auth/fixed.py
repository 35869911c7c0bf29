"""A stand-in for the Keystone door: whoever shows the box's bearer token calls as one fixed caller."""

import time
import uuid

import jwt
from msgspec import Raw

from stdiobox.accounts.routing import Caller
from stdiobox.front.auth import keystone
from stdiobox.front.auth.gate import Gate
from stdiobox.settings import Settings
from stdiobox.wire import jsonrpc, repair
from stdiobox.wire.http import Exchange
from stdiobox.wire.server import Handler

ASSERTION_SECONDS = 60


class DevDoor:
    """Only adds the signed identity. The box behind it checks and refuses as it does for the real door."""

    def __init__(self, settings: Settings, caller: Caller, box: Handler) -> None:
        self._settings = settings
        self._caller = caller
        self._box = box
        self._gate = Gate(settings)

    async def handle(self, exchange: Exchange) -> None:
        is_message = exchange.method == "POST" and exchange.path in ("/mcp", "/mcp/")
        if is_message and self._gate.denial(exchange.headers) is None:
            body = await exchange.body(self._settings.max_message_bytes)
            if (tool := called_tool(body)) is not None:
                exchange.headers[keystone.HEADER] = self._assertion(tool)
        await self._box(exchange)

    def _assertion(self, tool: str) -> str:
        caller, now = self._caller, int(time.time())
        claims = {
            "aud": self._settings.identity_audience,
            "sub": caller.sub,
            "sub_type": caller.sub_type,
            "roles": caller.roles,
            "rbac": caller.rbac,
            "iat": now,
            "exp": now + ASSERTION_SECONDS,
            "jti": uuid.uuid4().hex,
            "mcp_method": "tools/call",
            "mcp_target": tool,
        }
        key = self._settings.identity_secret.reveal()
        return jwt.encode(claims, key, "HS256", headers={"typ": keystone.TOKEN_TYPE})


def called_tool(body: bytes) -> str | None:
    """The tool of a `tools/call`; of an array, that of its first, since one assertion pays for one call."""
    try:
        body = repair.from_caller(body)
        for message in map(jsonrpc.decode, jsonrpc.batch(body) or [Raw(body)]):
            if message.method == "tools/call":
                return jsonrpc.string((jsonrpc.members(message.params) or {}).get("name"))
    except jsonrpc.RpcError:
        pass  # The box says what is wrong with it.
    return None
