"""Finding the files that a slot's uid has left outside its home, at little cost.

Such a file is in a directory that everyone may write to, so only the entries of those are examined. A
directory that has not changed since the last search is not even listed.
"""

import math
import os
import re
import stat
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

SHARED_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm", "/dev/mqueue", "/run/lock")
# Elsewhere: this far below the top of each local file system, which reaches /var/lib/php/sessions.
DEPTH_ELSEWHERE = 4
# Breadth first, so that a neighbour's endless tree hides nothing above it.
SEARCH_SECONDS = 10
# In a directory of this many files, one with a known name and inode is taken to have kept its owner.
CROWD = 5000
# File systems stamp with a coarser clock than ours.
STAMP_SLACK_SECONDS = 0.1

_LOCAL = frozenset({"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"})
_OPEN_TO_ALL = stat.S_IWOTH | stat.S_IXOTH
# A directory has two links and one for each directory in it. File systems that do not count say 1.
_LINKS_OF_A_LEAF = 2


class Listing(NamedTuple):
    # The directory's inode and change time; None if it may change again within that time's tick.
    version: tuple[int, int] | None = None
    directories: Sequence[str] = ()
    owners: Mapping[str, int] = {}
    strangers: Set[int] = frozenset()


class Litter:
    """Remembers what it has seen. What a forked copy learns is lost, so let the original `find` at times."""

    def __init__(self, uids: range) -> None:
        self._uids = uids
        self._listings: dict[str, Listing] = {}

    def find(self, since: float = math.inf) -> dict[str, int]:
        """The paths that belong to one of the uids, each with its owner.

        Outside the shared directories only those changed after the epoch `since` count: an older one may be
        the data of somebody who had the same number.
        """
        found: dict[str, int] = {}
        known, self._listings = self._listings, {}
        pending = deque((os.path.realpath(top), math.inf, -math.inf) for top in SHARED_DIRECTORIES)
        pending.extend((top, DEPTH_ELSEWHERE, since) for top in _mount_points(local=True))
        # A network file system may hang, and the local ones are in `pending` already.
        tops = {"/usr", *(path for path, _, _ in pending), *_mount_points(local=False)}
        deadline = time.monotonic() + SEARCH_SECONDS
        while pending and time.monotonic() < deadline:
            path, depth, not_before = pending.popleft()
            try:
                directory = os.lstat(path)
                is_open = directory.st_mode & _OPEN_TO_ALL == _OPEN_TO_ALL
                leads_on = (
                    depth and directory.st_nlink != _LINKS_OF_A_LEAF and directory.st_mode & stat.S_IXOTH
                )
                if not (is_open or leads_on) or path in self._listings:
                    continue
                listing = known.get(path, Listing())
                if listing.version != (directory.st_ino, directory.st_ctime_ns):
                    listing = self._list(path, directory, listing.strangers if is_open else None)
            except OSError:
                continue
            self._listings[path] = listing
            for owned, uid in listing.owners.items():
                with suppress(OSError):
                    if os.lstat(owned).st_ctime >= not_before:
                        found[owned] = uid
            below = math.inf if is_open else depth - 1
            pending.extend((each, below, not_before) for each in listing.directories if each not in tops)
        return found

    def _list(self, path: str, directory: os.stat_result, known: Set[int] | None) -> Listing:
        """Without `known`, the strangers' files that need no second look, no entry is examined."""
        settled = abs(time.time() - directory.st_ctime) > STAMP_SLACK_SECONDS
        directories, owners, strangers = [], {}, set()
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    try:
                        if entry.is_dir(follow_symlinks=False):
                            directories.append(os.path.join(path, entry.name))
                        if known is None:
                            continue
                        mark = hash((entry.name, entry.inode()))
                        if (
                            mark in known
                            or (uid := entry.stat(follow_symlinks=False).st_uid) not in self._uids
                        ):
                            strangers.add(mark)
                        else:
                            owners[os.path.join(path, entry.name)] = uid
                    except OSError:
                        continue
        finally:
            os.close(descriptor)
        version = (directory.st_ino, directory.st_ctime_ns) if settled else None
        return Listing(version, directories, owners, strangers if len(strangers) >= CROWD else frozenset())


def _mount_points(*, local: bool) -> Iterator[str]:
    with open("/proc/self/mounts", "rb") as mounts:
        for _, point, kind, options, *_ in map(bytes.split, mounts):
            if (kind.decode(errors="replace") in _LOCAL and options.startswith(b"rw")) == local:
                yield os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point))
