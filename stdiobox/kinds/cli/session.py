"""The box's side of a holder's life: configure it, and keep its login sealed in the store."""

import shutil
from collections.abc import AsyncIterator, Callable, Mapping, MutableMapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import msgspec
import trio

from stdiobox import logs
from stdiobox.kinds.cli import messages
from stdiobox.kinds.cli.messages import Opening, SavedLogin
from stdiobox.provider.account import Account
from stdiobox.provider.descriptor import Provider
from stdiobox.provider.held import CliServer
from stdiobox.refusals import Refusal
from stdiobox.store.store import Store
from stdiobox.tasks import background

SAVE_RETRY_SECONDS = 5

log = logs.get("holder")


class Link(Protocol):
    """What is needed here of the link to a child, whose room lies above this one. Nothing is masked."""

    @property
    def on_notification(self) -> MutableMapping[str, Callable[[bytes], None]]: ...

    async def request(self, method: str, params: bytes, /) -> bytes: ...


@asynccontextmanager
async def keep_login(
    link: Link,
    provider: Provider,
    account: Account,
    values: Mapping[str, str],
    store: Store | None,
    max_message_bytes: int,
) -> AsyncIterator[None]:
    """Enter after the handshake. Without `store`, as for a check, no login is resumed or saved.

    The holder logs in at its first call, so that a rejected login is an answer and not a failed start.
    """
    assert isinstance(provider.server, CliServer)
    server = replace(provider.server, program=locate(provider.server))
    keeper = _Keeper(store, account) if store else None
    saved = await keeper.load() if keeper else SavedLogin()
    secret_fields = tuple(field.name for field in account.variant.secret_fields if field.name in values)
    opening = Opening(server, dict(values), secret_fields, saved, max_message_bytes)
    await link.request(messages.OPEN_METHOD, msgspec.json.encode(opening))
    if keeper is None:
        yield
        return
    link.on_notification[messages.SESSION_NOTIFICATION] = keeper.note
    async with background(keeper.run):
        yield


def locate(server: CliServer) -> str:
    """On the box's own PATH, which is the one that the operator knows; a child's is shorter."""
    found = shutil.which(server.program)
    if found is None:
        raise Refusal(
            "instance_unavailable",
            f"The program {server.program} was not found, or is not executable.",
            "Install it on the box's PATH, or give its absolute path as server.cli.program.",
        )
    return str(Path(found).absolute())


class _Keeper:
    """Writes the newest session behind the calls' backs. The store ties it to this edition of the account."""

    def __init__(self, store: Store, account: Account) -> None:
        self._store = store
        self._profile, self._edition = account.profile, account.edition
        self._unsaved: bytes | None = None
        self._changed = trio.Event()

    async def load(self) -> SavedLogin:
        saved = await self._store.run(self._read)
        return msgspec.json.decode(saved, type=SavedLogin) if saved else SavedLogin()

    def note(self, params: bytes) -> None:
        self._unsaved = bytes(params)
        self._changed.set()

    async def run(self) -> None:
        try:
            while True:
                await self._changed.wait()
                self._changed = trio.Event()
                while not await self._save():
                    await trio.sleep(SAVE_RETRY_SECONDS)
        finally:
            with trio.CancelScope(shield=True):
                await self._save()

    async def _save(self) -> bool:
        state = self._unsaved
        if state is None:
            return True
        try:
            await self._store.run(self._write, state)
        except Refusal as refusal:
            log.warning("held_login_not_saved", profile=self._profile, cause=refusal.message)
            return False
        if self._unsaved is state:
            self._unsaved = None
        return True

    def _read(self) -> bytes | None:
        with self._store.read() as tx:
            return tx.logins.load(self._profile, self._edition)

    def _write(self, state: bytes) -> None:
        with self._store.write() as tx:
            tx.logins.save(self._profile, self._edition, state)
