"""Finding the files that a slot's uid has left outside its home, at little cost.

Such a file is in a directory that everyone may write to. Only those are searched, and of those only the
ones that have changed; other directories are just passed through, and only if they lead further.
"""

import os
import re
import stat
import time
from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress

SHARED_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm", "/dev/mqueue", "/run/lock")
# Elsewhere: this far below the top of each local file system, which reaches /var/lib/php/sessions.
DEPTH_ELSEWHERE = 4
# Breadth first, so that a neighbour's endless tree hides nothing above it.
SEARCH_SECONDS = 10

_LOCAL = frozenset({"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"})
_OPEN_TO_ALL = stat.S_IWOTH | stat.S_IXOTH
# A directory has two links and one for each directory in it. File systems that do not count say 1.
_LINKS_OF_A_LEAF = 2


def find(uids: Container[int], since: float | None = None) -> dict[str, int]:
    """The topmost paths that belong to one of `uids`, each with its owner.

    Without `since`, the epoch from which the uids were ours, only the shared directories are searched:
    an older file elsewhere may be the data of somebody who had the same number.
    """
    found: dict[str, int] = {}
    pending = deque((os.path.realpath(top), float("inf"), True) for top in SHARED_DIRECTORIES)
    if since is not None:
        pending.extend((top, DEPTH_ELSEWHERE, False) for top in _mount_points(local=True))
    # A network file system may hang, and the others are in `pending` already.
    tops = {path for path, _, _ in pending}.union(_mount_points(local=False))
    deadline = time.monotonic() + SEARCH_SECONDS
    seen = set()
    while pending and time.monotonic() < deadline:
        path, depth, shared = pending.popleft()
        with suppress(OSError):
            directory = os.lstat(path)
            if path in seen or not directory.st_mode & stat.S_IXOTH:
                continue
            seen.add(path)
            is_open = directory.st_mode & _OPEN_TO_ALL == _OPEN_TO_ALL
            changed = is_open and directory.st_ctime >= (since or 0)
            if changed or (directory.st_nlink != _LINKS_OF_A_LEAF and (depth or is_open)):
                owned, inner = _look(path, uids if changed else None, 0 if shared else since or 0)
                found |= owned
                below = float("inf") if is_open else depth - 1
                pending.extend((each, below, shared) for each in inner if each not in tops)
    return found


def _look(path: str, uids: Container[int] | None, since: float) -> tuple[dict[str, int], list[str]]:
    """What belongs to `uids` in this directory, and the other directories in it."""
    owned, inner = {}, []
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with os.scandir(descriptor) as entries:
            for entry in entries:
                try:
                    found = None if uids is None else entry.stat(follow_symlinks=False)
                    if uids and found and found.st_uid in uids and found.st_ctime >= since:
                        owned[os.path.join(path, entry.name)] = found.st_uid
                    elif entry.is_dir(follow_symlinks=False):
                        inner.append(os.path.join(path, entry.name))
                except OSError:
                    continue
    finally:
        os.close(descriptor)
    return owned, inner


def _mount_points(*, local: bool) -> Iterator[str]:
    with open("/proc/self/mounts", "rb") as mounts:
        for _, point, kind, options, *_ in map(bytes.split, mounts):
            if (kind.decode(errors="replace") in _LOCAL and options.startswith(b"rw")) == local:
                yield os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point))
