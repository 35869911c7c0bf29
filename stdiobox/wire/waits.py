"""The connections that only wait, and which of them is closed when a server is full."""

from collections import defaultdict

import trio

# Strangers keep this many, since every new connection is one until its request has been read.
STRANGERS_KEPT = 256
# So many requests of one sender may be half sent or half read without any of them being closed.
SENDERS_KEPT = 64

_Scopes = dict[trio.CancelScope, None]


class Waits:
    """A sender is None until a request has shown a valid token. Each dictionary is in order of age."""

    def __init__(self) -> None:
        self._idle: _Scopes = {}
        self._of: defaultdict[str | None, _Scopes] = defaultdict(dict)

    def add(self, scope: trio.CancelScope, sender: str | None, *, idle: bool) -> None:
        if idle:
            self._idle[scope] = None
        if sender is None or not idle:
            self._of[sender][scope] = None

    def remove(self, scope: trio.CancelScope, sender: str | None) -> None:
        self._idle.pop(scope, None)
        if (scopes := self._of.get(sender)) is not None:
            scopes.pop(scope, None)
            if not scopes:
                del self._of[sender]

    def end_one(self) -> bool:
        strangers = self._of.get(None, {})
        scopes = strangers if len(strangers) > STRANGERS_KEPT else self._idle or strangers or self._of_a_hog()
        if not scopes:
            return False
        oldest = next(iter(scopes))
        for each in (scopes, strangers, self._idle):
            each.pop(oldest, None)
        oldest.cancel()
        return True

    def end_idle(self) -> None:
        for scope in self._idle:
            scope.cancel()

    def _of_a_hog(self) -> _Scopes:
        most = max(self._of.values(), key=len, default={})
        return most if len(most) > SENDERS_KEPT else {}
