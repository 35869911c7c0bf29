"""Whether a child failed to start because the machine is short of something, and not for its account."""

import os
import re
from pathlib import Path

LEAST_FREE_BYTES = 1024 * 1024
LEAST_FREE_INODES = 16

_SHORTAGE = re.compile(
    r"No space left on device|Disk quota exceeded|Cannot allocate memory|Too many open files in system"
    r"|can't start new thread|fork: .*Resource temporarily unavailable|\b(ENOSPC|EDQUOT|ENOMEM|ENFILE)\b",
    re.IGNORECASE,
)


def shortage(run_dir: Path, stderr_tail: list[str]) -> str | None:
    """A sentence that says what is short, if anything is."""
    try:
        disk = os.statvfs(run_dir)
    except OSError as error:
        return f"The run directory cannot be used: {error.strerror}."
    # A file system without a limit reports none in all, and none free.
    if (disk.f_blocks and disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES) or (
        disk.f_files and disk.f_favail < LEAST_FREE_INODES
    ):
        return "The run directory is full."
    if any(map(_SHORTAGE.search, stderr_tail)):
        return "The machine is short of disk, memory or processes."
    return None
