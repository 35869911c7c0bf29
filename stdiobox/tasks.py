"""Background work that lasts as long as a block."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from stdiobox.refusals import ungrouped


@asynccontextmanager
async def background(*tasks: Callable[[], Awaitable[object]]) -> AsyncIterator[trio.Nursery]:
    """The tasks are cancelled when the block ends. A lone fault leaves as itself, not in a group."""
    with ungrouped():
        async with trio.open_nursery() as nursery:
            for task in tasks:
                nursery.start_soon(task)
            yield nursery
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def on_signal(act: Callable[[], object], *more: int) -> AsyncIterator[None]:
    """During the block, SIGTERM and SIGINT call `act` and do nothing else."""

    async def watch() -> None:
        async for _ in signals:
            act()

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, *more) as signals:
        async with background(watch):
            yield
