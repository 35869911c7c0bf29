"""What the kernel keeps for a uid after its last process: System V objects, and keyrings."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress

from stdiobox.processes.root import kernel

_CLONE_NEWIPC = 0x08000000
_IPC_RMID = 0
_SYS_KEYCTL = {"x86_64": 250, "aarch64": 219}.get(os.uname().machine, -1)
_GET_KEYRING_ID, _JOIN_SESSION, _SET_RIGHTS, _CLEAR, _GET_PERSISTENT = 0, 1, 5, 7, 22
_USUAL_RIGHTS = 0x1F3F0000
_PROCESS_KEYRING, _USER_KEYRING, _USER_SESSION_KEYRING = -2, -4, -5
# No keyrings here, as under Docker's seccomp profile, or one that nobody can read any more.
_NOTHING_TO_READ = (
    errno.ENOSYS,
    errno.EPERM,
    errno.EOPNOTSUPP,
    errno.ENOKEY,
    errno.EKEYREVOKED,
    errno.EKEYEXPIRED,
)


def separate() -> None:
    """For a child, while it is still root: as far as the kernel lets us, what it makes ends with it."""
    # Every child would else share the spawner's session keyring.
    with suppress(OSError):
        _keyctl(_JOIN_SESSION, 0)
    # It takes CAP_SYS_ADMIN, which a container lacks. There /dev/mqueue shows the POSIX message queues.
    with suppress(OSError):
        kernel.call("unshare", _CLONE_NEWIPC)


def has_system_v(uid: int) -> bool:
    return any(_system_v(uid))


def key_owners() -> set[int]:
    """A uid stays among them when its keyrings have been emptied."""
    with suppress(OSError), open("/proc/key-users") as users:
        return {int(line.partition(":")[0]) for line in users}
    return set()


def remove(uid: int) -> bool:
    """Call it as that uid. Raises OSError."""
    for function, number in list(_system_v(uid)):
        with suppress(OSError):
            kernel.call(function, number, _IPC_RMID, 0, 0)
    if uid in key_owners():
        _empty_keyring(_GET_KEYRING_ID, _USER_KEYRING, 1)
        _empty_keyring(_GET_KEYRING_ID, _USER_SESSION_KEYRING, 1)
        _empty_keyring(_GET_PERSISTENT, -1, _PROCESS_KEYRING)
    return not has_system_v(uid)


def _empty_keyring(*look_up: int) -> None:
    try:
        keyring = _keyctl(*look_up)
        # Its last owner may have closed it to us, or opened it to all. A persistent one allows neither.
        with suppress(OSError):
            _keyctl(_SET_RIGHTS, keyring, _USUAL_RIGHTS)
        _keyctl(_CLEAR, keyring)
    except OSError as error:
        if error.errno not in _NOTHING_TO_READ:
            raise


def _keyctl(*arguments: int) -> int:
    return kernel.call("syscall", _SYS_KEYCTL, *arguments)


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
