"""A child's pipes. Trio is asked only to wait, which saves two trips through its scheduler a call."""

import fcntl
import os
from collections import deque
from contextlib import suppress

import trio

READ_BYTES = 256 * 1024
USUAL_PIPE_BYTES = 64 * 1024
# Calls are bounded by the instance; this bounds replies to a child that asks and does not read.
MAX_QUEUED_LINES = 1024


def descriptor(stream: object) -> int:
    assert isinstance(stream, trio.lowlevel.FdStream)
    return stream.fileno()


async def receive(fd: int) -> bytes:
    """Empty at the end of the stream."""
    while True:
        await trio.lowlevel.wait_readable(fd)
        try:
            data = os.read(fd, READ_BYTES)
        except BlockingIOError:
            continue
        # Only a child that fills its pipe gets a larger one: the kernel caps their total for each user.
        if len(data) == USUAL_PIPE_BYTES:
            with suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, READ_BYTES)
        return data


class Outbox:
    """Lines for a child's stdin. A line that was begun is always finished before the next."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._begun = memoryview(b"")
        self._queue: deque[bytes] = deque()
        self._blocked = trio.Event()
        self.broken = False

    @property
    def full(self) -> bool:
        return len(self._queue) >= MAX_QUEUED_LINES

    def put(self, line: bytes) -> None:
        self._queue.append(line)
        if not self._blocked.is_set() and not self._write_now():
            self._blocked.set()

    def withdraw(self, line: bytes) -> bool:
        """Take a line back if none of it was written."""
        if found := line in self._queue:
            self._queue.remove(line)
        return found

    async def run(self) -> None:
        """Returns when the child has closed its stdin."""
        while not self.broken:
            await self._blocked.wait()
            await trio.lowlevel.wait_writable(self._fd)
            if self._write_now():
                self._blocked = trio.Event()

    def _write_now(self) -> bool:
        """Whether everything is written."""
        try:
            while self._begun or self._queue:
                data = self._begun or memoryview(self._queue[0])
                written = os.write(self._fd, data)
                if not self._begun:
                    self._queue.popleft()
                self._begun = data[written:] if written < len(data) else memoryview(b"")
        except OSError as error:
            self.broken = not isinstance(error, BlockingIOError)
            return False
        return True
