"""Writing the log to a pipe, socket or terminal without ever waiting for its reader."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

QUEUE_BYTES = 512 * 1024
# Errors have more room: audit rows that could not be stored are among them.
IMPORTANT_QUEUE_BYTES = 8 * 1024 * 1024
EXIT_WAIT_SECONDS = 0.5


class LogWriter:
    """A line that the reader has no room for waits in a queue, which a thread empties, or is dropped."""

    def __init__(self, fd: int, dropped_notice: Callable[[int], bytes]) -> None:
        self.dropped = 0
        self._fd = fd
        self._dropped_notice = dropped_notice
        self._told = 0
        self._poll = select.poll()
        self._poll.register(fd, select.POLLOUT)
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._empty_queue, name="log", daemon=True).start()

    def write(self, line: bytes, *, important: bool = False) -> None:
        with self._changed:
            # What polls as writable takes this much at once, and the thread would contend for the GIL.
            if not self._queue and len(line) <= select.PIPE_BUF and self._poll.poll(0):
                line = line[self._write_some(line) :]
            if not line:
                return
            if self._queued_bytes < (IMPORTANT_QUEUE_BYTES if important else QUEUE_BYTES):
                self._enqueue(line)
            else:
                self.dropped += 1

    def finish(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue, EXIT_WAIT_SECONDS)

    def _enqueue(self, line: bytes) -> None:
        self._queue.append(line)
        self._queued_bytes += len(line)
        self._changed.notify_all()

    def _empty_queue(self) -> None:
        writable = select.poll()
        writable.register(self._fd, select.POLLOUT)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                # They stay queued until they are written, so that no later line overtakes them.
                count, rest = len(self._queue), memoryview(b"".join(self._queue))
            while rest:
                writable.poll()
                rest = rest[self._write_some(rest) :]
            with self._changed:
                self._queued_bytes -= sum(len(self._queue.popleft()) for _ in range(count))
                if self.dropped > self._told:
                    self._enqueue(self._dropped_notice(self.dropped - self._told))
                    self._told = self.dropped
                self._changed.notify_all()

    def _write_some(self, data: bytes | memoryview) -> int:
        # A closed pipe under the log must not fail the work that is being logged.
        with suppress(OSError):
            try:
                return os.write(self._fd, data)
            except BlockingIOError:
                return 0
        return len(data)
