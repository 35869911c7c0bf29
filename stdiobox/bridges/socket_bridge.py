"""Join an agent's stdio to its job's socket, so that the agent sees an ordinary MCP stdio server."""

import argparse
import json
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from stdiobox.bridges.stdio import Write, line_writer, read_lines
from stdiobox.wire.lines import Overlong
from stdiobox.wire.vocabulary import PARSE_ERROR, REFUSED, TOOL_FAILED

DEFAULT_SOCKET = "/run/holder/job.sock"
# The largest BOX_MAX_MESSAGE_BYTES: the daemon applies its own limit, which the bridge cannot know.
MAX_LINE_BYTES = 1024 * 1024 * 1024
# One attempt for a connection that the daemon closed as idle, and one for its replacement.
SEND_ATTEMPTS = 2

Error = dict[str, Any]


def _lines_from(descriptor: int) -> Iterator[bytes]:
    """A line over the limit is cut short, and so is not JSON."""
    for line in read_lines(descriptor, MAX_LINE_BYTES):
        yield line.head if isinstance(line, Overlong) else line


def error_line(request_id: str, error: Error) -> bytes:
    return f'{{"jsonrpc":"2.0","id":{request_id},"error":{json.dumps(error)}}}'.encode()


def _error(code: int, reason: str, message: str) -> Error:
    return {"code": code, "message": message, "data": {"reason": reason}}


def _parse(line: bytes) -> dict[str, Any]:
    """Raises ValueError if the line is not JSON. What is not an object is for the daemon to refuse."""
    try:
        # `int` refuses NaN and Infinity, which Python would let pass.
        parsed = json.loads(line.decode(), parse_constant=int)
    except RecursionError:
        raise ValueError from None
    return parsed if isinstance(parsed, dict) else {}


class Connection:
    """One connection, and the size of each request that it has yet to answer, by its id as JSON."""

    def __init__(self, path: str, write: Write) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise
        self._write = write
        self._pending: dict[str, int] = {}
        self._sending = threading.Lock()
        lost = "The job's socket closed before it answered. The call may have run."
        self.last_word = _error(TOOL_FAILED, "connection_lost", lost)
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def send(self, line: bytes, request_id: str | None) -> bool:
        """False means that the daemon cannot have run the line, so it is safe to send it again."""
        with self._sending:
            if request_id:
                self._pending[request_id] = len(line)
            try:
                self._socket.sendall(line + b"\n")
            except OSError:
                self.forget(request_id)
                return False
        return True

    def forget(self, request_id: str | None) -> None:
        self._pending.pop(request_id or "", None)

    def finish(self) -> None:
        """Wait for the answers that are still due; the daemon closes after the last one."""
        with self._sending, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._reader.join()

    def _relay(self) -> None:
        for line in _lines_from(self._socket.fileno()):
            self._deliver(line)
        with self._sending:
            self._socket.close()
            for request_id in list(self._pending):
                self._write(error_line(request_id, self.last_word))

    def _deliver(self, line: bytes) -> None:
        try:
            message = _parse(line)
        except ValueError:
            return  # The daemon died in the middle of a line.
        if message.get("id") is None and message.get("error", {}).get("code") == REFUSED:
            self._assign(message["error"])
        else:
            self.forget(json.dumps(message.get("id")))
            self._write(line)

    def _assign(self, refusal: Error) -> None:
        """The daemon refused something whose id it never saw. Find the requests that it meant."""
        if (limit := refusal["data"].get("limit_bytes")) is None:
            self.last_word = refusal
            return
        for request_id, size in self._pending.copy().items():
            if size > limit:
                self.forget(request_id)
                self._write(error_line(request_id, refusal))


class Bridge:
    def __init__(self, path: str, write: Write) -> None:
        self._path = path
        self._write = write
        self._connection: Connection | None = Connection(path, write)

    def forward(self, line: bytes) -> None:
        try:
            message = _parse(line)
        except ValueError:
            self._write(error_line("null", {"code": PARSE_ERROR, "message": "The line is not JSON."}))
            return
        is_request = "method" in message and isinstance(message.get("id"), str | int | float)
        request_id = json.dumps(message["id"]) if is_request else None
        self._note_cancellation(message)
        if (error := self._send(line, request_id)) and request_id:
            self._write(error_line(request_id, error))

    def finish(self) -> None:
        if self._connection:
            self._connection.finish()

    def _note_cancellation(self, message: dict[str, Any]) -> None:
        params = message.get("params")
        if (
            self._connection
            and message.get("method") == "notifications/cancelled"
            and isinstance(params, dict)
        ):
            self._connection.forget(json.dumps(params.get("requestId")))

    def _send(self, line: bytes, request_id: str | None) -> Error | None:
        for _ in range(SEND_ATTEMPTS):
            try:
                connection = self._connection = self._connection or Connection(self._path, self._write)
            except OSError as error:
                return _error(REFUSED, "detached", unreachable(self._path, error))
            if connection.send(line, request_id):
                return None
            connection.finish()
            # A socket at the same path would now be another attachment's.
            if connection.last_word["data"].get("reason") == "detached":
                break
            self._connection = None
        return connection.last_word


def unreachable(path: str, error: OSError) -> str:
    cure = (
        "Run the job under the uid that owns the socket."
        if isinstance(error, PermissionError)
        else "Check that the job is attached and that its socket's directory is mounted."
    )
    return f"Cannot connect to {path}: {error.strerror or error}. {cure}"


def main() -> NoReturn:
    parser = argparse.ArgumentParser(prog="tool-mcp-bridge", description=__doc__)
    parser.add_argument(
        "--socket",
        default=os.environ.get("HOLDER_JOB_SOCKET") or DEFAULT_SOCKET,
        help=f"the job's socket (default: HOLDER_JOB_SOCKET, else {DEFAULT_SOCKET})",
    )
    path = parser.parse_args().socket
    try:
        bridge = Bridge(path, line_writer(exit_status=0))
    except OSError as error:
        sys.exit(f"tool-mcp-bridge: {unreachable(path, error)}")
    try:
        for line in _lines_from(sys.stdin.fileno()):
            bridge.forward(line)
        bridge.finish()
    except KeyboardInterrupt:
        os._exit(130)
    sys.exit(0)


if __name__ == "__main__":
    main()
