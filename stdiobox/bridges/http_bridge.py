"""`mcp-http-bridge`: MCP on stdio at one end, over HTTP at the other, with a thread for each exchange."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial

from stdiobox.bridges import http_messages, http_settings
from stdiobox.bridges.http_client import Client
from stdiobox.bridges.http_connection import CancelHandle, HttpFault
from stdiobox.bridges.http_messages import Message, NotAMessage
from stdiobox.bridges.http_settings import Remote
from stdiobox.bridges.stdio import Write, line_writer, read_lines
from stdiobox.wire import vocabulary
from stdiobox.wire.lines import Overlong

MAX_REQUESTS = 32
# Notifications and responses are answered at once, so only a dead server lets this many pile up.
# Then stdin waits.
MAX_OTHER_MESSAGES = 256
GOODBYE_SECONDS = 1

_HANDSHAKE = ("initialize", "notifications/initialized")


class Bridge:
    def __init__(self, remote: Remote, write: Write) -> None:
        self._write = write
        self._client = Client(remote, write)
        self._limit = remote.max_message_bytes
        self._lock = threading.Lock()
        self._requests: dict[CancelHandle, Message] = {}
        self._others = threading.Semaphore(MAX_OTHER_MESSAGES)
        self._threads: list[threading.Thread] = []
        self._handshake_step: threading.Thread | None = None

    def take(self, line: bytes | Overlong) -> None:
        """Start on one line from stdin."""
        try:
            if isinstance(line, Overlong):
                text = f"Invalid request: the line is longer than {self._limit} bytes."
                raise NotAMessage(vocabulary.INVALID_REQUEST, text)
            message = http_messages.parse(line)
        except NotAMessage as fault:
            self._write(http_messages.error(None, fault.code, str(fault)))
            return
        if message.is_request:
            self._take_request(message)
        elif message.method != "notifications/cancelled" or self._cancel(message):
            self._others.acquire()
            self._start(message, partial(self._tell, message))

    def finish(self) -> None:
        """Wait for what is under way, then end the session."""
        for thread in self._threads:
            thread.join()
        goodbye = threading.Thread(target=self._client.end_session, args=(CancelHandle(),), daemon=True)
        goodbye.start()
        goodbye.join(GOODBYE_SECONDS)

    def _take_request(self, message: Message) -> None:
        line = CancelHandle()
        with self._lock:
            if has_room := len(self._requests) < MAX_REQUESTS:
                self._requests[line] = message
        if has_room:
            self._start(message, partial(self._ask, message, line))
        else:
            text = f"Too many requests: {MAX_REQUESTS} are under way. Send it again when one has ended."
            self._write(http_messages.error(message.id, http_messages.TOO_MANY_REQUESTS, text))

    def _cancel(self, notice: Message) -> bool:
        """Hang up on the request. True if the server must be told too: in the stateless era that was all."""
        wanted = http_messages.as_id(notice.at("params", "requestId"))
        with self._lock:
            found = [(line, request) for line, request in self._requests.items() if request.id == wanted]
        for line, _ in found:
            line.hang_up()
        return all(request.stateless_version is None for _, request in found)

    def _start(self, message: Message, work: Callable[[], None]) -> None:
        # A client may write its handshake and its first request in one go; the server must see them in
        # order. A response never waits, since the handshake itself may be waiting for it.
        earlier = self._handshake_step if message.method is not None else None

        def run() -> None:
            if earlier is not None:
                earlier.join()
            work()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        if message.method in _HANDSHAKE:
            self._handshake_step = thread

    def _ask(self, request: Message, line: CancelHandle) -> None:
        answer = http_messages.error(request.id, vocabulary.INTERNAL_ERROR, "The bridge failed.")
        try:
            if received := self._client.send(request, line):
                answer = received.line
        except HttpFault as fault:
            answer = http_messages.error(request.id, vocabulary.INTERNAL_ERROR, str(fault))
        finally:
            # Its place is free before the client can see the answer and send the next.
            with self._lock:
                del self._requests[line]
            if not line.hung_up.is_set():
                self._write(answer)

    def _tell(self, message: Message) -> None:
        try:
            self._client.send(message, CancelHandle())
        except HttpFault as fault:
            print(f"mcp-http-bridge: a notification or response was not delivered: {fault}", file=sys.stderr)
        finally:
            self._others.release()


def main(argv: Sequence[str] | None = None) -> int:
    remote = http_settings.read(argv, os.environ)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    bridge = Bridge(remote, line_writer(exit_status=1))
    for line in read_lines(sys.stdin.fileno(), remote.max_message_bytes):
        bridge.take(line)
    bridge.finish()
    return 0


if __name__ == "__main__":
    sys.exit(main())
