"""Lines in and out, as both bridges need them."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from stdiobox.wire.lines import LineFramer, Overlong

READ_BYTES = 64 * 1024

Write = Callable[[bytes], None]


def read_lines(descriptor: int, limit: int) -> Iterator[bytes | Overlong]:
    framer = LineFramer(limit)
    # Linux reports a reset only after all that the peer wrote has been read, so it is an ordinary end.
    with suppress(OSError):
        while data := os.read(descriptor, READ_BYTES):
            yield from framer.feed(data)
    yield from framer.finish()


def line_writer(*, exit_status: int) -> Write:
    """To stdout, from any thread. When nobody reads any more, the process ends with that status."""
    lock = threading.Lock()

    def write(line: bytes) -> None:
        with lock:
            try:
                sys.stdout.buffer.write(line + b"\n")
                sys.stdout.buffer.flush()
            except OSError as error:
                # The main thread may be blocked on stdin for ever. Exiting hangs up on every call.
                os._exit(exit_status if isinstance(error, BrokenPipeError) else 1)

    return write
