"""The box's side of confinement: each `socket()` of a child is answered with a connection to the proxy."""

import errno
import os
import select
import socket
from contextlib import suppress

import trio

from stdiobox.processes.root import confinement

CONNECT_TIMEOUT_SECONDS = 5


async def relay_sockets(listener: int, proxy_port: int) -> None:
    """Answer one request at a time, so that a child that floods us holds up only itself."""
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while True:
        await trio.lowlevel.wait_readable(listener)
        # Trio also wakes us for a hang-up, when receiving would block.
        events = dict(poller.poll(0)).get(listener, 0)
        if events & select.POLLIN:
            # A signal or its death can take the child out of the call at any moment.
            with suppress(OSError):
                await _answer(listener, confinement.receive(listener), proxy_port)
        elif events & select.POLLHUP:
            return


async def _answer(listener: int, request: confinement.SocketRequest, proxy_port: int) -> None:
    try:
        with trio.socket.socket() as connection, trio.fail_after(CONNECT_TIMEOUT_SECONDS):
            await connection.connect(("127.0.0.1", proxy_port))
            os.set_blocking(connection.fileno(), not request.type & socket.SOCK_NONBLOCK)
            confinement.grant(listener, request, connection.fileno())
    except trio.TooSlowError:
        confinement.deny(listener, request, errno.ETIMEDOUT)
    except OSError as error:
        confinement.deny(listener, request, error.errno or errno.EIO)
