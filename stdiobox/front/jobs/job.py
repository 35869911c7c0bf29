"""One attachment. Everything that acts for a job holds this object, never the job's id."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from stdiobox import stamps
from stdiobox.calls import Call
from stdiobox.front.jobs.orders import Order
from stdiobox.holder.errors import REFUSED
from stdiobox.holder.jobroot import JobRoot
from stdiobox.instances.peer import Progress
from stdiobox.wire.eras import Request
from stdiobox.wire.jsonrpc import RpcError


def refused(reason: str, message: str, **more: object) -> RpcError:
    return RpcError(REFUSED, message, {"reason": reason, **more})


class Job:
    def __init__(self, order: Order, root: JobRoot) -> None:
        self.order = order
        self.root = root
        self.caller = order.caller
        self.attached_at = stamps.now()
        self.expires_at = stamps.stamp(time.time() + order.ttl_seconds)
        self._deadline = trio.current_time() + order.ttl_seconds
        # The job's own tasks run in this scope. Cancelling it is what detaches the job.
        self.scope = trio.CancelScope(deadline=self._deadline)
        self.gone = trio.Event()
        self._calls = 0
        self._winding_down = False
        self._visits: dict[trio.CancelScope, trio.Event] = {}

    @property
    def ended(self) -> bool:
        return self.scope.cancel_called

    @property
    def expired(self) -> bool:
        return trio.current_time() >= self._deadline

    @property
    def visits(self) -> int:
        return len(self._visits)

    def call(self, request: Request, tool: str, arguments: bytes | None, progress: Progress | None) -> Call:
        """Raises RpcError once the job takes no more calls."""
        if self._winding_down:
            raise refused("shutting_down", "The daemon is stopping. This call did not run.")
        return Call(
            self.caller,
            tool,
            arguments,
            request.meta,
            progress=progress,
            era=request.era,
            job=self.order.job_id,
            tool_patterns=self.order.tools,
            job_root=self.root,
        )

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around a call and its reply, which `wind_down` waits for."""
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._end_if_quiet()

    def wind_down(self, seconds: float) -> None:
        """Detach when the running calls have ended, or after this long."""
        self._winding_down = True
        self.scope.deadline = min(self._deadline, trio.current_time() + seconds)
        self._end_if_quiet()

    def _end_if_quiet(self) -> None:
        if self._winding_down and not self._calls:
            self.scope.cancel()

    @contextmanager
    def visit(self) -> Iterator[trio.CancelScope]:
        """Work for this job in a task that is not the job's. A detach cancels it and waits for it."""
        with trio.CancelScope() as scope:
            self._visits[scope] = trio.Event()
            try:
                yield scope
            finally:
                self._visits.pop(scope).set()

    async def end_visits(self) -> None:
        for scope in self._visits:
            scope.cancel()
        for left in list(self._visits.values()):
            await left.wait()
