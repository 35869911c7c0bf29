"""Recognises the error of a server that writes beside its code, and words the cure."""

import re
from collections.abc import Iterable
from pathlib import Path

NOT_WRITABLE = re.compile(
    r"EACCES|EROFS|EPERM|(?i:permission denied|read-only|readonly|unable to open database)"
)


def cause(lines: Iterable[str], installed: Path | None) -> str | None:
    """If one of these errors names a path below `installed`."""
    named = re.compile(rf"{re.escape(str(installed))}/([^\s'\",:\\]+)")
    found = (named.search(line) for line in lines if installed and NOT_WRITABLE.search(line))
    if (path := next((each[1] for each in found if each), None)) is None:
        return None
    # Not a relative path, which some servers join to their code's directory.
    return (
        f"It writes beside its code ({path}), which is read-only in the box because every account shares it. "
        "Set the variable or flag that moves that file to /proc/self/cwd/NAME, which is in the child's home."
    )
