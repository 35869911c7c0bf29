"""The `requestState` that a caller gets with a question: a sealed name for it, and nothing of the child's."""

import hmac
import secrets
import time

from stdiobox.refusals import Refusal

NONCE_BYTES = 16
_AGAIN = "Make the call again from its start."


class BadRound(Refusal):
    """A fault of protocol, which MCP wants as a JSON-RPC error even from a tool."""

    def __init__(self, message: str) -> None:
        super().__init__("invalid_argument", message, _AGAIN)


class RequestStates:
    """Replicas share the key, so that each can tell another's state from a forged one."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._replica = secrets.token_hex(NONCE_BYTES // 2)

    def new(self, seconds: float) -> str:
        return self._sealed(f"{self._replica}.{int(time.time() + seconds)}.{secrets.token_hex(NONCE_BYTES)}")

    def why_not_open(self, state: str) -> Refusal:
        body = state.rpartition(".")[0]
        if not state.isascii() or not hmac.compare_digest(state, self._sealed(body)):
            return BadRound("The requestState is not one that this box gave out.")
        replica, expires, _ = body.split(".")
        if replica != self._replica:
            return refused(
                "This question was asked by another replica of the box, or before its restart.",
                "If it goes on, the operator must send all of a caller's requests to one replica.",
            )
        if int(expires) <= time.time():
            return refused("This question has expired.", "BOX_CALL_TIMEOUT_SECONDS is the time to answer.")
        return refused("This question is no longer open: a requestState works once, and for a short time.")

    def _sealed(self, body: str) -> str:
        return f"{body}.{hmac.digest(self._key, body.encode(), 'sha256').hex()}"


def refused(message: str, more: str = "") -> Refusal:
    return Refusal("request_state_rejected", message, f"{_AGAIN} {more}".strip())
