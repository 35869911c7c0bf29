"""The connections that only wait, and which of them is closed when a server is full."""

from collections import defaultdict
from collections.abc import Callable

# Strangers keep this many, since every new connection is one until its request has been read.
STRANGERS_KEPT = 256
# So many requests of one sender may be half sent or half read without any of them being closed.
SENDERS_KEPT = 64

# Ends one wait.
End = Callable[[], object]
_Ends = dict[End, None]


class Waits:
    """A sender is None until a request has shown a valid token. Each dictionary is in order of age."""

    def __init__(self) -> None:
        self._idle: _Ends = {}
        self._of: defaultdict[str | None, _Ends] = defaultdict(dict)

    def add(self, end: End, sender: str | None, *, idle: bool) -> None:
        if idle:
            self._idle[end] = None
        if sender is None or not idle:
            self._of[sender][end] = None

    def remove(self, end: End, sender: str | None) -> None:
        self._idle.pop(end, None)
        if (ends := self._of.get(sender)) is not None:
            ends.pop(end, None)
            if not ends:
                del self._of[sender]

    def end_one(self) -> bool:
        strangers = self._of.get(None, {})
        ends = strangers if len(strangers) > STRANGERS_KEPT else self._idle or strangers or self._of_a_hog()
        if not ends:
            return False
        oldest = next(iter(ends))
        for each in (ends, strangers, self._idle):
            each.pop(oldest, None)
        oldest()
        return True

    def end_idle(self) -> None:
        for end in self._idle:
            end()

    def _of_a_hog(self) -> _Ends:
        most = max(self._of.values(), key=len, default={})
        return most if len(most) > SENDERS_KEPT else {}
