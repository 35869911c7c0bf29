"""The runtime directory: one daemon's lock, its control socket and its jobs' sockets.

The root half of `hold` uses this too, so it imports only the standard library.
"""

import fcntl
import hashlib
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stdiobox.processes.root import trees
from stdiobox.refusals import Refusal

# sun_path holds 108 bytes, and most clients want one of them for a closing zero.
MAX_SOCKET_PATH_BYTES = 107
BACKLOG = 128
# A daemon that was killed a moment ago may not have been reaped yet.
LOCK_WAIT_SECONDS = 2
# The root spawner of a killed daemon lives on until it has stopped the children.
SPAWNER_WAIT_SECONDS = 15
LOCK_POLL_SECONDS = 0.05

_LOCK = "holder.lock"


@dataclass(frozen=True)
class Runtime:
    path: Path

    @property
    def control_socket(self) -> Path:
        return self.path / "holder.sock"

    @property
    def jobs(self) -> Path:
        return self.path / "jobs"

    @property
    def run_dir(self) -> Path:
        """The children's homes: out where their uids can reach, and the same after a kill, to be cleared."""
        digest = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()
        return Path(f"/tmp/box-hold-{digest[:12]}")

    def job_socket(self, job_id: str, provider: str) -> Path:
        return self.jobs / job_id / provider / "job.sock"

    def claim(self, uid: int) -> int:
        """Make the directory `uid`'s and lock it. It stays locked while the returned descriptor is open."""
        check_socket_path(self.control_socket, "Give --runtime a shorter directory.")
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            lock = self._lock()
            self.give_to(uid)
            return lock
        except OSError as error:
            raise self._unusable(error.strerror) from None

    def give_to(self, uid: int) -> None:
        """A directory that holds anything else keeps its owner and mode; `reset` tells if that will do."""
        with suppress(PermissionError):
            if set(os.listdir(self.path)) <= {_LOCK, self.jobs.name, self.control_socket.name}:
                self.path.chmod(0o700)
                if self.path.stat().st_uid != uid:
                    os.chown(self.path, uid, uid)
                    # The new uid could not remove what the last one left.
                    trees.remove(self.jobs)

    def outwait_spawner(self) -> None:
        with suppress(OSError):
            homes = os.open(self.run_dir, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            _acquire(homes, SPAWNER_WAIT_SECONDS)
            os.close(homes)

    def reset(self) -> None:
        """Remove every socket, and whatever jobs left beside theirs. Only the lock's holder may."""
        try:
            trees.remove(self.control_socket)
            trees.remove(self.jobs)
            self.jobs.mkdir(0o700)
        except OSError as error:
            raise self._unusable(f"{error.strerror}, for uid {os.geteuid()}") from None

    def _lock(self) -> int:
        # The lock file marks a directory as ours. Without it, only sockets may be thrown away.
        if _LOCK not in os.listdir(self.path) and any(map(_holds_data, (self.jobs, self.control_socket))):
            raise self._unusable("it has a `jobs` or `holder.sock` that no daemon made")
        flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        lock = os.open(self.path / _LOCK, flags, 0o644)
        if not _acquire(lock, LOCK_WAIT_SECONDS):
            os.close(lock)
            raise Refusal(
                "already_running",
                f"Another daemon holds {self.path}.",
                "Stop it with `holderctl shutdown`, or give this one a directory of its own.",
            )
        return lock

    def _unusable(self, reason: str | None) -> Refusal:
        return Refusal(
            "runtime_unusable",
            f"{self.path} cannot be the runtime directory: {reason}.",
            "Give --runtime a new or empty directory, in a place that the daemon's uid can reach.",
        )


def _holds_data(path: Path) -> bool:
    if path.is_symlink() or not path.is_dir():
        return path.is_symlink() or (path.exists() and not path.is_socket())
    return any(not Path(parent, name).is_socket() for parent, _, names in os.walk(path) for name in names)


def _acquire(lock: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(LOCK_POLL_SECONDS)
    return False


def check_socket_path(path: Path, hint: str) -> None:
    if (size := len(os.fsencode(path))) > MAX_SOCKET_PATH_BYTES:
        message = (
            f"The path {path} is too long for a socket: {size} bytes, of {MAX_SOCKET_PATH_BYTES} at most."
        )
        raise Refusal("socket_path_too_long", message, hint)


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        # On Linux the file takes the socket's mode, so it is never open to others, even for a moment.
        os.fchmod(listener.fileno(), 0o600)
        listener.bind(os.fspath(path))
        listener.listen(BACKLOG)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener
