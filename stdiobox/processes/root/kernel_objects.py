"""What the kernel keeps for a uid after its last process: System V objects, and keyrings."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress

from stdiobox.processes.root import kernel

_CLONE_NEWIPC = 0x08000000
_IPC_RMID = 0
_SYS_KEYCTL = {"x86_64": 250, "aarch64": 219}.get(os.uname().machine, -1)
_GET_KEYRING_ID, _JOIN_SESSION, _CLEAR, _INVALIDATE, _GET_PERSISTENT = 0, 1, 7, 21, 22
_PROCESS_KEYRING, _USER_KEYRING, _USER_SESSION_KEYRING = -2, -4, -5
# No keyrings here, as under Docker's seccomp profile, or one that nobody can read any more.
_NOTHING_TO_READ = (errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP, errno.EKEYREVOKED, errno.EKEYEXPIRED)


def separate() -> None:
    """For a child, while it is still root: as far as the kernel lets us, what it makes ends with it."""
    # Every child would else share the spawner's session keyring.
    with suppress(OSError):
        _keyctl(_JOIN_SESSION, 0)
    # It takes CAP_SYS_ADMIN, which a container lacks. There /dev/mqueue shows the POSIX message queues.
    with suppress(OSError):
        kernel.call("unshare", _CLONE_NEWIPC)


def exist(uid: int) -> bool:
    return _has_keys(uid) or any(_system_v(uid))


def remove(uid: int) -> bool:
    """Call it as that uid. Raises OSError."""
    for function, number in list(_system_v(uid)):
        with suppress(OSError):
            kernel.call(function, number, _IPC_RMID, 0, 0)
    if _has_keys(uid):
        # The first holds a link to the second, which gives us the right to clear that.
        _remove_keyring(_GET_KEYRING_ID, _USER_SESSION_KEYRING, 1)
        _remove_keyring(_GET_KEYRING_ID, _USER_KEYRING, 1)
        _remove_keyring(_GET_PERSISTENT, -1, _PROCESS_KEYRING)
    return not any(_system_v(uid))


def _remove_keyring(*look_up: int) -> None:
    try:
        keyring = _keyctl(*look_up)
        _keyctl(_CLEAR, keyring)
        # So that the next owner gets a new one, with the usual rights.
        _keyctl(_INVALIDATE, keyring)
    except OSError as error:
        if error.errno not in _NOTHING_TO_READ:
            raise


def _keyctl(*arguments: int) -> int:
    return kernel.call("syscall", _SYS_KEYCTL, *arguments)


def _has_keys(uid: int) -> bool:
    with suppress(OSError), open("/proc/key-users") as users:
        return any(line.split(":")[0].strip() == str(uid) for line in users)
    return False


def _system_v(uid: int) -> Iterator[tuple[str, int]]:
    """The function that removes each object, and its id. A maker keeps its rights to one given away."""
    for kind in ("shm", "msg", "sem"):
        with suppress(FileNotFoundError), open(f"/proc/sysvipc/{kind}") as table:
            names = table.readline().split()
            for row in (dict(zip(names, line.split(), strict=False)) for line in table):
                # Removed already, and kept only for a neighbour that has it mapped.
                removed = kind == "shm" and int(row["perms"], 8) & 0o1000
                if str(uid) in (row["uid"], row["cuid"]) and not removed:
                    yield f"{kind}ctl", int(row[names[1]])
