"""Doing one piece of `launch`'s work under another uid."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from stdiobox import logs
from stdiobox.refusals import Refusal
from stdiobox.system.forking import fork_to

MAX_ANSWER_BYTES = 1024 * 1024


def run(uid: int, work: Callable[[], Any]) -> Any:
    """What `work` returns must be JSON. A Refusal that it raises is raised here."""
    read_end, write_end = os.pipe()

    def answer() -> bool:
        try:
            outcome = {"result": work()}
        except Refusal as refusal:
            outcome = {"refusal": [refusal.code, refusal.message, refusal.hint]}
        except Exception as error:
            logs.get("launch").bug("helper_failed", error, uid=uid)
            return False
        with open(write_end, "w") as pipe:
            json.dump(outcome, pipe)
        return True

    sys.stderr.flush()
    with open(read_end, "rb") as pipe:
        try:
            pid = fork_to(answer, uid, keep_fds=[write_end])
        finally:
            os.close(write_end)
        text = pipe.read(MAX_ANSWER_BYTES)
    if os.waitpid(pid, 0)[1]:
        raise Refusal("helper_failed", f"The process that works as uid {uid} ended early.", "See the log.")
    outcome = json.loads(text)
    if "refusal" in outcome:
        raise Refusal(*outcome["refusal"])
    return outcome["result"]
