"""The way in which one box tells who calls, for all of its paths."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from stdiobox.front.auth import Authenticator
from stdiobox.front.auth.keystone import Keystone
from stdiobox.settings import Settings


@dataclass(frozen=True)
class Admission:
    """`authenticator` takes the settings that hold at a path, and that path."""

    authenticator: Callable[[Settings, str], Authenticator]


@asynccontextmanager
async def open_admission(settings: Settings) -> AsyncIterator[Admission]:
    """Raises ConfigError."""
    yield Admission(lambda own, _path: Keystone(own))
