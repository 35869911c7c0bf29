"""Searches a running child for a secret, from outside."""

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil


def places_holding(pid, needles):
    """Where a process and its descendants have one of the needles."""
    found, child = set(), psutil.Process(pid)
    for process in (child, *child.children(recursive=True)):
        files = (path for path in Path(process.environ()["HOME"]).rglob("*") if path.is_file())
        places = {
            "environment": [Path(f"/proc/{process.pid}/environ").read_bytes()],
            "files": map(Path.read_bytes, files),
            "memory": memory_of(process.pid),
        }
        found |= {
            name for name, parts in places.items() if any(n.encode() in p for p in parts for n in needles)
        }
    return found


def memory_of(pid):
    """Each writable mapping that has been touched. Node reserves gigabytes that it never uses."""
    mappings = r"^(\w+)-(\w+) rw.*?^Rss: +(\d+).*?^Swap: +(\d+)"
    found = re.findall(mappings, Path(f"/proc/{pid}/smaps").read_text(), re.MULTILINE | re.DOTALL)
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end, resident, swapped in found:
            # A running process may unmap a range before it is read.
            with suppress(OSError):
                if int(resident) or int(swapped):
                    yield os.pread(memory.fileno(), int(end, 16) - int(start, 16), int(start, 16))
