"""One run of a program, in a process group of its own, under one deadline and with bounded output."""

import os
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import trio

from stdiobox.holder.errors import HeldRefusal, Reason

KEPT_STDERR_BYTES = 64 * 1024
REAP_SECONDS = 2
MAY_HAVE_RUN = "The operation may have taken effect at the vendor."

# The leader stays a zombie until its group is killed, so that number cannot be anyone else's by then.
_WITHOUT_REAPING = os.WEXITED | os.WNOWAIT


@dataclass(frozen=True, repr=False)
class Finished:
    """`status` is negative for a signal. `stderr` is the start of it, cut if `KEPT_STDERR_BYTES` long."""

    status: int
    stdout: bytes
    stderr: bytes


async def run(
    argv: Sequence[str], *, env: Mapping[str, str], cwd: Path, stdin: bytes, seconds: float, max_bytes: int
) -> Finished:
    """However this ends, the group is dead by then."""
    stdout, stderr = bytearray(), bytearray()
    async with _group(argv, env, cwd) as process:
        with trio.move_on_after(seconds) as deadline:
            async with trio.open_nursery() as feeding:
                feeding.start_soon(_feed, process.stdin, stdin)
                async with trio.open_nursery() as reading:
                    reading.start_soon(_await_exit, process.pid)
                    reading.start_soon(_read_stderr, process.stderr, stderr)
                    await _read_stdout(process.stdout, stdout, max_bytes)
                    if len(stdout) > max_bytes:
                        reading.cancel_scope.cancel()
                feeding.cancel_scope.cancel()
        exited = os.waitid(os.P_PID, process.pid, _WITHOUT_REAPING | os.WNOHANG) is not None
    if len(stdout) > max_bytes:
        message = f"The program printed more than {max_bytes} bytes."
        raise HeldRefusal(Reason.OUTPUT_TOO_LARGE, message, "Ask for less, or raise max_output_bytes.")
    if deadline.cancelled_caught and exited:
        message = f"The program ended, but a descendant still held its output after {seconds:g} s."
        raise HeldRefusal(Reason.DESCENDANT_HOLDS_PIPE, message, MAY_HAVE_RUN)
    if deadline.cancelled_caught:
        raise HeldRefusal(Reason.TIMEOUT, f"The program did not end within {seconds:g} s.", MAY_HAVE_RUN)
    return Finished(process.returncode, bytes(stdout), bytes(stderr))


@asynccontextmanager
async def _group(
    argv: Sequence[str], env: Mapping[str, str], cwd: Path
) -> AsyncIterator[subprocess.Popen[bytes]]:
    pipe = subprocess.PIPE
    try:
        # Not Trio's own process, which would reap the leader at once.
        process = subprocess.Popen(
            argv, env=env, cwd=cwd, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "a value holds a NUL character"
        message = f"{argv[0]} cannot be run by uid {os.getuid()}: {cause}."
        raise HeldRefusal(Reason.CANNOT_RUN, message, "Install it where every user can run it.") from None
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
            stream.close()
        with trio.move_on_after(REAP_SECONDS, shield=True):
            await trio.to_thread.run_sync(process.wait, abandon_on_cancel=True)


async def _await_exit(pid: int) -> None:
    await trio.to_thread.run_sync(os.waitid, os.P_PID, pid, _WITHOUT_REAPING, abandon_on_cancel=True)


def _take_over(pipe: IO[bytes] | None) -> trio.lowlevel.FdStream:
    assert pipe is not None
    with pipe:
        return trio.lowlevel.FdStream(os.dup(pipe.fileno()))


async def _feed(pipe: IO[bytes] | None, data: bytes) -> None:
    async with _take_over(pipe) as stream:
        with suppress(trio.BrokenResourceError):
            await stream.send_all(data)


async def _read_stdout(pipe: IO[bytes] | None, into: bytearray, max_bytes: int) -> None:
    async with _take_over(pipe) as stream:
        while len(into) <= max_bytes and (chunk := await stream.receive_some()):
            into += chunk


async def _read_stderr(pipe: IO[bytes] | None, into: bytearray) -> None:
    async with _take_over(pipe) as stream:
        async for chunk in stream:
            into += chunk[: KEPT_STDERR_BYTES - len(into)]
