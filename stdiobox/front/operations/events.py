"""Live events for watchers. Each has a bounded queue of its own, so a slow one slows nothing else."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from stdiobox.store.records import AuditRow
from stdiobox.wire.jsonrpc import encode

MAX_WATCHERS = 16
MAX_QUEUED_EVENTS = 1024


class Watcher:
    def __init__(self, sub_hash: Callable[[str], str]) -> None:
        self._sub_hash = sub_hash
        self._rows: deque[AuditRow] = deque()
        self._dropped = 0
        self._waiting = trio.Event()

    def offer(self, row: AuditRow) -> None:
        if len(self._rows) == MAX_QUEUED_EVENTS:
            self._rows.popleft()
            self._dropped += 1
        self._rows.append(row)
        self._waiting.set()

    async def next_message(self) -> str:
        while not self._rows:
            self._waiting = trio.Event()
            await self._waiting.wait()
        if dropped := self._dropped:
            self._dropped = 0
            return encode({"event": "dropped", "count": dropped}).decode()
        row = self._rows.popleft()
        shown = ("at", "event", "outcome", "tool", "profile_id", "tier", "code", "duration_ms", "detail")
        sub_hash = row.sub and self._sub_hash(row.sub)
        return encode({**{name: getattr(row, name) for name in shown}, "sub_hash": sub_hash}).decode()


class Events:
    def __init__(self, sub_hash: Callable[[str], str]) -> None:
        self._sub_hash = sub_hash
        self._watchers: list[Watcher] = []

    @property
    def full(self) -> bool:
        return len(self._watchers) >= MAX_WATCHERS

    def observe(self, row: AuditRow) -> None:
        for watcher in self._watchers:
            watcher.offer(row)

    @contextmanager
    def watch(self) -> Iterator[Watcher]:
        watcher = Watcher(self._sub_hash)
        self._watchers.append(watcher)
        try:
            yield watcher
        finally:
            self._watchers.remove(watcher)
