"""A child that has answered the handshake: calls with their deadline and mask, and the ping loop."""

from dataclasses import dataclass
from functools import partial

import trio
from msgspec import Raw

from stdiobox import logs
from stdiobox.instances.link import Link, ToolCall
from stdiobox.instances.peer import Progress
from stdiobox.instances.rules import MAX_MISSED_PINGS, Silence
from stdiobox.instances.stderr import ChildLog
from stdiobox.masking import Mask, hide_token_shapes
from stdiobox.refusals import Refusal
from stdiobox.system.slots import Slot
from stdiobox.wire import jsonrpc
from stdiobox.wire.jsonrpc import Members, RpcError

PING_EVERY_SECONDS = 15
PING_TIMEOUT_SECONDS = 5
MAX_ERROR_CHARS = 2000

log = logs.get("instances")


class ChildError(Refusal):
    """The child's JSON-RPC error. `error` is that error, masked."""

    def __init__(self, error: RpcError) -> None:
        super().__init__(
            "upstream_error",
            f"The server answered with an error: {error.message}",
            "Check the arguments against the tool's schema. If they are right, tell the box's operator.",
            upstream_code=error.code,
        )
        self.error = error
        self.lacks_capability = error.code == jsonrpc.MISSING_CAPABILITY


def lost(what_happened: str) -> Refusal:
    return Refusal(
        "instance_unavailable",
        f"The server {what_happened}.",
        "The call may have run, and the box never repeats one. Check its effect, then call again.",
    )


@dataclass
class Running:
    profile: str
    link: Link
    slot: Slot
    pid: int
    mask: Mask
    log: ChildLog
    call_timeout_seconds: float

    async def call(self, call: ToolCall) -> bytes:
        """The raw result, masked. Raises Refusal."""
        progress = None if call.progress is None else partial(self._masked_progress, call.progress)
        deadline = trio.current_time() + self.call_timeout_seconds
        try:
            return self.mask.json(await self.link.call_tool(call, progress, deadline))
        except RpcError as error:
            raise ChildError(masked_error(error, self.mask)) from None
        except trio.TooSlowError:
            raise Refusal(
                "upstream_timeout",
                f"The server did not answer within {self.call_timeout_seconds} seconds.",
                "The call may have run. Ask for less, or ask the operator to raise BOX_CALL_TIMEOUT_SECONDS.",
            ) from None

    async def keep_pinging(self) -> None:
        """Returns when the link has closed, and closes it when the child is frozen."""
        silence, heard, due = Silence(), self.link.heard, trio.current_time()
        while silence.misses < MAX_MISSED_PINGS:
            due = max(due + PING_EVERY_SECONDS, trio.current_time())
            await trio.sleep_until(due)
            if self.link.heard != heard:
                silence, heard = Silence(), self.link.heard
            try:
                with trio.move_on_after(PING_TIMEOUT_SECONDS):
                    await self.link.ping()
            except Refusal:
                return
            if self.link.heard == heard and silence.missed(trio.current_time(), self.link.first_deadline):
                log.warning(f"instance {self.profile} missed ping {silence.misses}/{MAX_MISSED_PINGS}")
        self.link.close(lost(f"missed {MAX_MISSED_PINGS} pings in a row and is being restarted"))

    def _masked_progress(self, deliver: Progress, params: Members) -> None:
        deliver(jsonrpc.members(self.mask.json(jsonrpc.encode(params))) or {})


def masked_error(error: RpcError, mask: Mask) -> RpcError:
    data = None if error.data is None else Raw(mask.json(jsonrpc.encode(error.data)))
    return RpcError(error.code, hide_token_shapes(mask.text(error.message))[:MAX_ERROR_CHARS], data)
