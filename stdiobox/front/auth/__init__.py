"""Who is calling. A new way to tell is one `Authenticator`."""

from collections.abc import Mapping
from typing import Protocol

from stdiobox.calls import Identity
from stdiobox.front.auth.gate import Denial


class Principal(Protocol):
    """Whoever was let in: the sender of an HTTP request, or the job that owns a socket."""

    @property
    def sender(self) -> str:
        """Whose shares of memory and connections the request counts against. It grants nothing."""

    async def identify(self, method: str, target: str) -> Identity:
        """For whom this one call is made. Raises Refusal, or RpcError when no call is taken."""


class Authenticator(Protocol):
    @property
    def may_wait(self) -> bool:
        """Whether `admit` can. A full server may then take the connection of a request that waits."""

    async def admit(self, headers: Mapping[str, str]) -> Principal | Denial:
        """Asked of every HTTP request, before its body is read."""
