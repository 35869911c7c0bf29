"""The one way around Trio's streams: descriptors are read and written at once, and Trio only waits.

That saves a trip through the scheduler for each read and write. `Alarms` saves the two cancel scopes that
every call would have. docs/performance.md says what each is worth.
"""

import fcntl
import math
import os
import select
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

import trio

READ_BYTES = 256 * 1024
USUAL_PIPE_BYTES = 64 * 1024
# What a slow reader may fall behind before what it can do without is dropped.
MAX_BEHIND_BYTES = 256 * 1024
HANGUP_POLL_SECONDS = 0.1

_NOTHING = memoryview(b"")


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


def receive_now(sock: socket.socket, max_bytes: int) -> bytes | None:
    """None when nothing has come yet, and empty when nothing more will."""
    try:
        return sock.recv(max_bytes)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def interrupter(sock: socket.socket) -> Callable[[], None]:
    """What stands in for `cancel`: the task that waits for the socket gets trio.ClosedResourceError."""
    return partial(trio.lowlevel.notify_closing, sock)


class Outbox:
    """Messages for a pipe or a socket. One that was begun is always finished before the next."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._begun = _NOTHING
        self._queue: deque[bytes] = deque()
        # What `run` waits for.
        self._blocked: trio.Event | None = None
        self.unsent_bytes = 0
        self.sent_bytes = 0
        # The peer is gone, and all that is put is dropped.
        self.broken = False

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def is_behind(self) -> bool:
        return self.unsent_bytes > MAX_BEHIND_BYTES

    def put(self, *parts: bytes) -> None:
        """Write what the peer takes at once, and keep the rest for `flush`. A large part is not copied."""
        if self.broken:
            return
        size, written = sum(map(len, parts)), 0
        if size <= USUAL_PIPE_BYTES and not self.unsent_bytes:
            try:
                written = os.writev(self._fd, parts)
            except OSError:
                written = 0  # `write_now` meets the fault again.
            self.sent_bytes += written
            if written == size:
                return
        if written:
            self._begun = memoryview(b"".join(parts))[written:]
        else:
            self._queue.extend(parts if size > USUAL_PIPE_BYTES else [b"".join(parts)])
        self.unsent_bytes += size - written
        self.write_now()

    def abandon(self) -> None:
        self.broken, self.unsent_bytes, self._begun = True, 0, _NOTHING
        self._queue.clear()
        if self._blocked is not None:
            self._blocked.set()

    def withdraw(self, message: bytes) -> bool:
        """Take a message back if none of it was written."""
        if found := message in self._queue:
            self._queue.remove(message)
            self.unsent_bytes -= len(message)
        return found

    async def flush(self) -> None:
        async with self._flushing:
            while self.unsent_bytes:
                await trio.lowlevel.wait_writable(self._fd)
                self.write_now()

    async def run(self) -> None:
        """Flush for writers that do not wait. Returns when the peer is gone."""
        while not self.broken:
            self._blocked = trio.Event()
            if not self.unsent_bytes:
                await self._blocked.wait()
            await self.flush()

    def write_now(self) -> None:
        try:
            while self._begun or self._queue:
                data = self._begun or memoryview(self._queue[0])
                written = os.write(self._fd, data)
                if not self._begun:
                    self._queue.popleft()
                self._begun = data[written:] if written < len(data) else _NOTHING
                self.unsent_bytes -= written
                self.sent_bytes += written
        except BlockingIOError:
            if self._blocked is not None:
                self._blocked.set()
        except OSError:
            self.abandon()

    @cached_property
    def _flushing(self) -> trio.Lock:
        return trio.Lock()


class Alarms:
    """Deadlines that are hardly ever reached. One cancel scope stands for the first of them."""

    def __init__(self) -> None:
        self._due: dict[Callable[[], object], float] = {}
        self._first = math.inf
        self._sleeping = trio.CancelScope()

    def set(self, ring: Callable[[], object], deadline: float) -> None:
        """`run` calls `ring` once at the deadline. It must neither wait nor raise."""
        self._due[ring] = deadline
        if deadline < self._first:
            self._first = self._sleeping.deadline = deadline

    def clear(self, ring: Callable[[], object]) -> bool:
        """Whether it had not rung."""
        return self._due.pop(ring, None) is not None

    async def run(self) -> None:
        while True:
            with self._sleeping:
                await trio.sleep_forever()
            now = trio.current_time()
            for ring in [ring for ring, deadline in self._due.items() if deadline <= now]:
                del self._due[ring]
                ring()
            self._first = min(self._due.values(), default=math.inf)
            self._sleeping = trio.CancelScope(deadline=self._first)


class Hangups:
    """Looks at all watched sockets at once: Trio cannot wait for a hang-up without reading the input."""

    def __init__(self) -> None:
        self._watched: dict[int, Callable[[], object]] = {}
        self._wanted = trio.Event()

    def watch(self, fd: int, on_hangup: Callable[[], object]) -> None:
        """It is called soon after the peer closes the connection, and again until `forget`."""
        self._watched[fd] = on_hangup
        self._wanted.set()

    def forget(self, fd: int) -> None:
        self._watched.pop(fd, None)

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            await trio.sleep(HANGUP_POLL_SECONDS)
            poll = select.poll()
            for fd in self._watched:
                poll.register(fd, getattr(select, "POLLRDHUP", select.POLLHUP))
            for fd, _ in poll.poll(0):
                self._watched[fd]()
            if not self._watched:
                self._wanted = trio.Event()
