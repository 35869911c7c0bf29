"""One profile's child as its callers meet it: waiting for its start, taking turns, and its end."""

from dataclasses import dataclass
from enum import StrEnum

import trio

from stdiobox import stamps
from stdiobox.instances.link import ToolCall
from stdiobox.instances.running import Running
from stdiobox.provider.account import Account
from stdiobox.provider.snapshot import Drift
from stdiobox.refusals import Refusal

CALLS_AT_ONCE = 8
TURN_WAIT_SECONDS = 30


class State(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    BACKOFF = "backoff"
    FAILED = "failed"


@dataclass(frozen=True)
class InstanceView:
    state: State
    slot: int | None = None
    generation: int | None = None
    tools: int | None = None
    started_at: str | None = None
    last_call_at: str | None = None
    restarts: int = 0
    drift: Drift | None = None


class Instance:
    def __init__(self, account: Account, generation: int) -> None:
        self.account = account
        self.generation = generation
        self.state = State.STARTING
        self.running: Running | None = None
        self.tools: int | None = None
        self.drift: Drift | None = None
        self.started_at = stamps.now()
        self.last_call_at: str | None = None
        self.last_used = trio.current_time()
        # Calls that hold it, whether they run or wait for the start or for a turn.
        self.users = 0
        self.draining = False
        self.has_seat = False
        self.scope = trio.CancelScope()
        self.used_once = trio.Event()
        self.stop_reason = ""
        self._settled = trio.Event()
        self._failure: Refusal | None = None
        self._turns = trio.Semaphore(CALLS_AT_ONCE)

    def __enter__(self) -> None:
        self.users += 1

    def __exit__(self, *_: object) -> None:
        self.users -= 1
        self.last_used = trio.current_time()
        self.used_once.set()
        if self.draining and not self.users:
            self.stop("replaced")

    async def ready(self) -> Running:
        if not self._settled.is_set():
            await self._settled.wait()
        if (failure := self._failure) is not None:
            raise Refusal(failure.code, failure.message, failure.hint, **failure.extra)
        assert self.running is not None
        return self.running

    async def call(self, call: ToolCall) -> bytes:
        self.last_call_at = stamps.now()
        running = await self.ready()
        try:
            self._turns.acquire_nowait()
        except trio.WouldBlock:
            await self._wait_for_turn()
        try:
            if running.link.closed.is_set():
                raise unavailable(f"The server for {self.account.profile} ended while this call waited.", 1)
            return await running.call(call)
        finally:
            # Eviction goes by the end of the last call, and what administrators see must agree with it.
            self.last_call_at = stamps.now()
            self._turns.release()

    def started(self, running: Running) -> None:
        self.running, self.state = running, State.RUNNING
        self._settled.set()

    def fail_waiters(self, reason: Refusal) -> None:
        """For the calls that wait for a start which will not come."""
        if not self._settled.is_set():
            self._failure = reason
            self._settled.set()

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        self.state = State.STOPPING
        self.scope.cancel()

    def view(self, restarts: int) -> InstanceView:
        slot = self.running.slot.number if self.running else None
        return InstanceView(
            self.state,
            slot,
            self.generation,
            self.tools,
            self.started_at,
            self.last_call_at,
            restarts,
            self.drift,
        )

    async def _wait_for_turn(self) -> None:
        with trio.move_on_after(TURN_WAIT_SECONDS):
            await self._turns.acquire()
            return
        raise Refusal(
            "instance_busy",
            f"The account {self.account.profile} has had {CALLS_AT_ONCE} calls in flight "
            f"for {TURN_WAIT_SECONDS} seconds.",
            "This call did not run. Try again when fewer run at once.",
            retryable=True,
        )


def unavailable(message: str, seconds: int) -> Refusal:
    hint = f"This call did not run. Try again in {seconds} s; creds_check shows an administrator why."
    return Refusal("instance_unavailable", message, hint, retryable=True, retry_after_seconds=seconds)
