"""Join an agent's stdio to its job's socket, so that the agent sees an ordinary MCP stdio server."""

import argparse
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from stdiobox.wire.lines import LineFramer, Overlong

DEFAULT_SOCKET = "/run/holder/job.sock"
# The largest BOX_MAX_MESSAGE_BYTES: the daemon applies its own limit, which the bridge cannot know.
MAX_LINE_BYTES = 1024 * 1024 * 1024
READ_BYTES = 64 * 1024
# One attempt for a connection that the daemon closed as idle, and one for its replacement.
SEND_ATTEMPTS = 2

PARSE_ERROR = -32700
REFUSED = 1003
FAILED = 1004

Error = dict[str, Any]
Write = Callable[[bytes], None]


def read_lines(read: Callable[[int], bytes]) -> Iterator[bytes | Overlong]:
    framer = LineFramer(MAX_LINE_BYTES)
    # Linux reports a reset only after all that the peer wrote has been read, so it is an ordinary end.
    with suppress(ConnectionError):
        while data := read(READ_BYTES):
            yield from framer.feed(data)
    yield from framer.finish()


def error_line(request_id: str, error: Error) -> bytes:
    return f'{{"jsonrpc":"2.0","id":{request_id},"error":{json.dumps(error)}}}'.encode()


def _error(code: int, reason: str, message: str) -> Error:
    return {"code": code, "message": message, "data": {"reason": reason}}


def _messages(line: bytes | Overlong) -> list[dict[str, Any]]:
    """The messages on a line, which may be a batch. Raises ValueError if it is not JSON."""
    if isinstance(line, Overlong):
        raise ValueError
    try:
        parsed = json.loads(line)
    except RecursionError:
        raise ValueError from None
    return [each for each in (parsed if isinstance(parsed, list) else [parsed]) if isinstance(each, dict)]


class Connection:
    """One connection, and the ids (as JSON) of the requests that it has yet to answer."""

    def __init__(self, path: str, write: Write) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise
        self._write = write
        self._pending: set[str] = set()
        self._sending = threading.Lock()
        self.last_word = _error(
            FAILED, "connection_lost", "The job's socket closed before it answered. The call may have run."
        )
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def send(self, line: bytes, ids: set[str]) -> bool:
        """False means that the daemon cannot have run the line, so it is safe to send it again."""
        with self._sending:
            self._pending |= ids
            try:
                self._socket.sendall(line + b"\n")
            except OSError:
                self._pending -= ids
                return False
        return True

    def forget(self, request_id: str) -> None:
        self._pending.discard(request_id)

    def finish(self) -> None:
        """Wait for the answers that are still due; the daemon closes after the last one."""
        with self._sending, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._reader.join()

    def _relay(self) -> None:
        for line in read_lines(self._socket.recv):
            self._deliver(line)
        with self._sending:
            self._socket.close()
            for request_id in sorted(self._pending):
                self._write(error_line(request_id, self.last_word))

    def _deliver(self, line: bytes | Overlong) -> None:
        try:
            messages = _messages(line)
        except ValueError:
            return  # The daemon died in the middle of a line.
        for message in messages:
            if message.get("id") is not None:
                self.forget(json.dumps(message["id"]))
            elif message.get("error", {}).get("code") == REFUSED:
                # The daemon says why it hangs up. That is the answer to whatever is still pending.
                self.last_word = message["error"]
                return
        assert isinstance(line, bytes)
        self._write(line)


class Bridge:
    def __init__(self, path: str, write: Write) -> None:
        self._path = path
        self._write = write
        self._connection: Connection | None = Connection(path, write)

    def forward(self, line: bytes | Overlong) -> None:
        try:
            messages = _messages(line)
        except ValueError:
            self._write(error_line("null", {"code": PARSE_ERROR, "message": "The line is not JSON."}))
            return
        assert isinstance(line, bytes)
        ids = {json.dumps(each["id"]) for each in messages if "method" in each and each.get("id") is not None}
        for message in messages:
            self._note_cancellation(message)
        if error := self._send(line, ids):
            for request_id in sorted(ids):
                self._write(error_line(request_id, error))

    def finish(self) -> None:
        if self._connection:
            self._connection.finish()
            self._connection = None

    def _note_cancellation(self, message: dict[str, Any]) -> None:
        params = message.get("params")
        if (
            self._connection
            and message.get("method") == "notifications/cancelled"
            and isinstance(params, dict)
        ):
            self._connection.forget(json.dumps(params.get("requestId")))

    def _send(self, line: bytes, ids: set[str]) -> Error | None:
        for _ in range(SEND_ATTEMPTS):
            try:
                connection = self._connection = self._connection or Connection(self._path, self._write)
            except OSError as error:
                return _error(REFUSED, "detached", unreachable(self._path, error))
            if connection.send(line, ids):
                return None
            self.finish()
        return connection.last_word


def unreachable(path: str, error: OSError) -> str:
    cure = (
        "Run the job under the uid that owns the socket."
        if isinstance(error, PermissionError)
        else "Check that the job is attached and that its socket's directory is mounted."
    )
    return f"Cannot connect to {path}: {error.strerror or error}. {cure}"


def _line_writer() -> Write:
    lock = threading.Lock()

    def write(line: bytes) -> None:
        with lock:
            try:
                sys.stdout.buffer.write(line + b"\n")
                sys.stdout.buffer.flush()
            except BrokenPipeError:
                # The agent is gone, and the main thread may be blocked on stdin for ever.
                os._exit(0)

    return write


def main() -> NoReturn:
    parser = argparse.ArgumentParser(prog="tool-mcp-bridge", description=__doc__)
    parser.add_argument(
        "--socket",
        default=os.environ.get("HOLDER_JOB_SOCKET") or DEFAULT_SOCKET,
        help=f"the job's socket (default: HOLDER_JOB_SOCKET, else {DEFAULT_SOCKET})",
    )
    path = parser.parse_args().socket
    try:
        bridge = Bridge(path, _line_writer())
    except OSError as error:
        sys.exit(f"tool-mcp-bridge: {unreachable(path, error)}")
    try:
        for line in read_lines(partial(os.read, sys.stdin.fileno())):
            bridge.forward(line)
        bridge.finish()
    except KeyboardInterrupt:
        os._exit(130)
    sys.exit(0)


if __name__ == "__main__":
    main()
