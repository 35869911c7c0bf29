"""`stdio-box dev --stdio`: the box's own bridge joins this process's stdin and stdout to its port."""

import os
import sys

import trio

from stdiobox.settings import Settings

TOKEN_VARIABLE = "STDIO_BOX_DEV_TOKEN"


async def serve(settings: Settings) -> int:
    """Returns when stdin has ended and every request has its answer."""
    url = f"http://{settings.host}:{settings.port}"
    argv = [sys.executable, "-P", "-m", "stdiobox.bridges.http_bridge", "--proxy-url", url]
    done = await trio.run_process(
        [*argv, "--placeholder-env", TOKEN_VARIABLE],
        stdin=None,
        check=False,
        env=os.environ | {TOKEN_VARIABLE: settings.bearer_token.reveal()},
    )
    return 1 if done.returncode else 0
