"""A child's stderr, and the noise on its stdout: always drained, logged masked and rate-limited."""

from collections import deque
from contextlib import suppress

import trio

from stdiobox import logs
from stdiobox.counters import Counters
from stdiobox.instances.rules import TokenBucket
from stdiobox.masking import Mask, hide_token_shapes
from stdiobox.wire.lines import LineFramer, Overlong

LINES_PER_SECOND = 50
BURST_LINES = 200
MAX_LOGGED_CHARS = 2000
# Far more than is logged, because a secret is masked before the line is cut.
MAX_HELD_BYTES = 64 * 1024
TAIL_LINES = 20

stderr_log = logs.get("child.stderr")
stdout_log = logs.get("child.stdout")


class ChildLog:
    def __init__(self, mask: Mask, counters: Counters, **labels: object) -> None:
        self._mask = mask
        self._counters = counters
        self._labels = labels
        self._bucket = TokenBucket(LINES_PER_SECOND, BURST_LINES, trio.current_time())
        self._framer = LineFramer(MAX_HELD_BYTES)
        self._tail: deque[bytes | Overlong] = deque(maxlen=TAIL_LINES)
        self._suppressed = 0
        self._suppressing = trio.Event()
        self.ended = trio.Event()

    async def drain(self, stderr: trio.abc.ReceiveStream) -> None:
        """Ends only with the stream: a child that is being stopped must not block on its last words."""
        with trio.CancelScope(shield=True), suppress(trio.ClosedResourceError):
            async for data in stderr:
                self._stderr_lines(self._framer.feed(self._thin(bytes(data))))
        self._stderr_lines(self._framer.finish())
        self.ended.set()

    async def report_suppressed(self) -> None:
        while True:
            await self._suppressing.wait()
            try:
                await trio.sleep(1)
            finally:
                stderr_log.warning(f"suppressed {self._suppressed} stderr line(s)", **self._labels)
            self._suppressed, self._suppressing = 0, trio.Event()

    def noise(self, line: bytes) -> None:
        if self._allowed():
            held = line if len(line) <= MAX_HELD_BYTES else Overlong(line[:MAX_HELD_BYTES])
            stdout_log.info("stdout_line_skipped", line=self._shown(held), **self._labels)

    def warning(self, event: str) -> None:
        if self._allowed():
            stdout_log.warning(event, **self._labels)

    def tail(self) -> list[str]:
        return [self._shown(line) for line in self._tail]

    def _stderr_lines(self, lines: list[bytes | Overlong]) -> None:
        self._tail.extend(lines)
        for line in lines:
            if self._allowed():
                stderr_log.info("child_stderr", line=self._shown(line), **self._labels)

    def _thin(self, data: bytes) -> bytes:
        """Of a flood only the first lines can be logged and the last kept; the rest is just counted."""
        if data.count(b"\n") <= BURST_LINES + TAIL_LINES + 1:
            return data
        *first, rest = data.split(b"\n", BURST_LINES)
        middle, *last = rest.rsplit(b"\n", TAIL_LINES + 1)
        self._suppress(middle.count(b"\n") + 1)
        return b"\n".join(first + last)

    def _allowed(self) -> bool:
        if not (allowed := self._bucket.take(trio.current_time())):
            self._suppress(1)
        return allowed

    def _suppress(self, count: int) -> None:
        self._suppressed += count
        self._counters.stderr_suppressed_total += count
        self._suppressing.set()

    def _shown(self, line: bytes | Overlong) -> str:
        if isinstance(line, Overlong):
            masked = self._mask.head(line.head.decode(errors="replace"))
        else:
            masked = self._mask.text(line.decode(errors="replace"))
        return hide_token_shapes(masked[: 2 * MAX_LOGGED_CHARS])[:MAX_LOGGED_CHARS]
