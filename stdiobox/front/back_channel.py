"""Questions to a handshake caller, on a connection that is its own."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio
from msgspec import Raw

from stdiobox.wire import elicitation, jsonrpc
from stdiobox.wire.jsonrpc import Members, Message, encode


@dataclass
class Declared:
    """What the latest `initialize` of a job said. A bridge that reconnects does not repeat it."""

    takes_forms: bool = False


class BackChannel:
    def __init__(
        self, send: Callable[[bytes], Awaitable[None]], notify: Callable[[bytes], None], latest: Declared
    ) -> None:
        self._send = send
        self._notify = notify
        self._latest = latest
        self._own: bool | None = None
        self._waiting: dict[str, trio.MemorySendChannel[Raw]] = {}
        self._closed = False

    @property
    def takes_forms(self) -> bool:
        return self._latest.takes_forms if self._own is None else self._own

    def initialized(self, params: Members) -> None:
        self._own = self._latest.takes_forms = elicitation.takes_forms(params.get("capabilities"))

    async def ask(self, forms: Members) -> Members:
        return {key: await self._ask_one(request) for key, request in forms.items()}

    def take(self, response: Message) -> None:
        if waiting := self._waiting.pop(jsonrpc.string(response.id) or "", None):
            waiting.send_nowait(elicitation.answer_in(response.result) or elicitation.CANCELLED)

    def close(self) -> None:
        """The caller has stopped writing."""
        self._closed = True
        while self._waiting:
            self._waiting.popitem()[1].send_nowait(elicitation.CANCELLED)

    async def _ask_one(self, request: Raw) -> Raw:
        if self._closed:
            return elicitation.CANCELLED
        # Not a count: a late answer may arrive on the bridge's next connection.
        id = f"question-{secrets.token_hex(8)}"
        self._waiting[id], answer = trio.open_memory_channel[Raw](1)
        params = elicitation.params_of(request)
        try:
            await self._send(
                encode({"jsonrpc": "2.0", "id": id, "method": elicitation.METHOD, "params": params})
            )
            return await answer.receive()
        finally:
            if self._waiting.pop(id, None):
                self._notify(jsonrpc.notification("notifications/cancelled", {"requestId": id}))
