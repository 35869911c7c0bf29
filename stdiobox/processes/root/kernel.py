"""The Linux calls that `os` lacks."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_SYS_PIDFD_OPEN = 434  # the same on every architecture

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes) -> int:
    """Call libc with each integer as a full register, which variadic functions need."""
    values = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_libc, function)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def hide_memory() -> None:
    """Keep other processes of this uid out of our memory and environment."""
    call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def return_free_memory() -> None:
    """glibc keeps what was freed, such as the buffers of large results. Other C libraries lack this call."""
    if hasattr(_libc, "malloc_trim"):
        call("malloc_trim", 0)


def adopt_orphans() -> None:
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def forbid_new_privileges() -> None:
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def die_with(parent: int) -> None:
    """Be killed when the thread that forked us ends. A change of uid undoes this, so call it afterwards."""
    call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def drop_capabilities() -> None:
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    nothing = (ctypes.c_uint32 * 6)()
    call("capset", ctypes.addressof(header), ctypes.addressof(nothing))


def become(uid: int) -> None:
    """Be `uid` for good, with a group of the same number and no other."""
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    # A service manager can arrange for capabilities to outlive a change of uid.
    drop_capabilities()
    forbid_new_privileges()


def pidfd_open(pid: int) -> int:
    """Some builds of Python have no `os.pidfd_open`."""
    return call("syscall", _SYS_PIDFD_OPEN, pid, 0)


def flush_filesystem(fd: int) -> None:
    call("syncfs", fd)
