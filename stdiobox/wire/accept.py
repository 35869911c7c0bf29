"""The one accept loop, for every listener of the box."""

import errno
import socket
from collections.abc import Awaitable, Callable

import trio

from stdiobox import logs

ACCEPTS_PER_TURN = 1024
RETRY_SECONDS = 0.1
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)

# Takes a new, non-blocking connection, and owns it from then on.
Take = Callable[[socket.socket], Awaitable[None]]

log = logs.get("http")


async def accept_forever(listener: socket.socket, take: Take, make_room: Callable[[], object] = bool) -> None:
    """`make_room` is called when the process is out of descriptors."""
    while True:
        await trio.lowlevel.wait_readable(listener)
        if not await accept_queued(listener, take):
            make_room()
            await trio.sleep(RETRY_SECONDS)


async def accept_queued(listener: socket.socket, take: Take) -> bool:
    for _ in range(ACCEPTS_PER_TURN):
        try:
            connection, _ = listener.accept()
        except BlockingIOError:
            break
        except OSError as error:
            if error.errno in _OUT_OF_RESOURCES:
                log.warning("accept_failed", reason=error.strerror, hint="Raise the limit of open files.")
                return False
        else:
            connection.setblocking(False)
            await take(connection)
    return True


async def serve_at_most(
    limit: int, listener: socket.socket, converse: Take, when_full: Callable[[], object] = bool
) -> None:
    """A task for each connection. Past the limit they wait in the listener's queue, and cost nothing."""
    room = trio.Semaphore(limit)

    async def run(connection: socket.socket) -> None:
        with connection:
            await converse(connection)
        room.release()

    async def take(connection: socket.socket) -> None:
        connections.start_soon(run, connection)
        if room.value == 0:
            when_full()
        await room.acquire()

    async with trio.open_nursery() as connections:
        await room.acquire()
        await accept_forever(listener, take)
