"""Clears up after a spawner that was killed.

Its children die with it, but not their own descendants, and the wrapper may not signal those. In a
container they end with PID 1. Elsewhere a shell sleeps on a pipe from the spawner, and runs this if
the pipe closes without a word.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence

from stdiobox.processes.root import process_table
from stdiobox.processes.root.forking import MAX_PROCESSES, fork_to
from stdiobox.processes.root.litter import Litter
from stdiobox.processes.root.reaping import reap
from stdiobox.processes.root.run_dir import RunDir
from stdiobox.processes.root.uids import UidRange


def engage(command: Sequence[str], uids: UidRange, run_dir: RunDir) -> int:
    """`command` runs `main`. Returns the end of the pipe that the spawner must hold."""
    read_end, write_end = os.pipe()
    # It holds both claims, so that no other box has them while it works.
    locks = [uids.lock, run_dir.lock]

    def start() -> bool:
        subprocess.Popen(
            ["/bin/sh", "-c", 'read -r word || exec "$@"', "sh", *command, json.dumps([uids, run_dir])],
            env={},
            cwd="/",
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=locks,
            start_new_session=True,
        )
        return True

    # Through a process that ends at once, so that it is no child of the wrapper.
    os.waitpid(fork_to(start, keep_fds=[read_end, *locks]), 0)
    os.close(read_end)
    return write_end


def main() -> None:
    uids, homes = json.loads(sys.argv[-1])
    run_dir = RunDir(*homes)
    litter = Litter(UidRange(*uids).uids)
    for slot in run_dir.slots():
        reap(UidRange(*uids), run_dir, slot, _was_ours, litter.find)
    run_dir.release()


def _was_ours(pid: int) -> bool:
    """The spawner's orphans have gone to init, so descent no longer tells them from others.

    Only a box gives a slot's uid these limits, and only one in a container ignores our claim.
    """
    return process_table.has_child_limits(pid, MAX_PROCESSES) and not process_table.in_container(pid)
