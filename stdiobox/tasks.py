"""Background work that lasts as long as a block."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from stdiobox.refusals import sole_cause


@asynccontextmanager
async def background(*tasks: Callable[[], Awaitable[object]]) -> AsyncIterator[trio.Nursery]:
    """The tasks are cancelled when the block ends. A lone fault leaves as itself, not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            for task in tasks:
                nursery.start_soon(task)
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # Grouped with a cancellation, a fault would slip past `except Exception` and end the parent.
        # The cancellation is not lost: Trio raises it again at the next wait.
        if (faults := group.split(trio.Cancelled)[1]) is None:
            raise
        fault = sole_cause(faults)
        raise fault from fault.__cause__
