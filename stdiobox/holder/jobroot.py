"""A job's directory, for as long as its attachment lasts."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeVar

import trio

from stdiobox.holder import beneath
from stdiobox.holder.errors import HeldRefusal, Reason
from stdiobox.refusals import invalid

T = TypeVar("T")


class JobRoot:
    """Held by descriptor, so renaming or replacing the path later leads nowhere else."""

    def __init__(self, path: Path) -> None:
        try:
            self.path = Path(os.path.realpath(path, strict=True))
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            raise invalid(
                f"The job root {path} cannot be opened by uid {os.getuid()}: {error.strerror}.",
                f"Give a directory that uid {os.getuid()} can read and write.",
            ) from None
        self._lock = trio.Lock()
        self._closed = False

    async def read(self, path: PurePosixPath, max_bytes: int) -> bytes:
        return await self._use(lambda root: beneath.read(root, path, max_bytes))

    async def check_writable(self, path: PurePosixPath) -> None:
        await self._use(lambda root: beneath.check_writable(root, path))

    async def publish(self, files: Mapping[PurePosixPath, bytes]) -> None:
        await self._use(lambda root: beneath.publish(root, files))

    async def aclose(self) -> None:
        """Wait for a write that has begun. Once this returns, nothing is read or written any more."""
        was_closed, self._closed = self._closed, True
        with trio.CancelScope(shield=True):
            async with self._lock:
                if not was_closed:
                    os.close(self._descriptor)

    async def _use(self, action: Callable[[int], T]) -> T:
        async with self._lock:
            if self._closed:
                raise HeldRefusal(Reason.DETACHED, "This job was detached.", "Its files are left alone.")
            # A cancelled call still waits for its thread, so the lock outlasts the write.
            return await trio.to_thread.run_sync(action, self._descriptor)
