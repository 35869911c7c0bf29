"""A load generator on bare sockets. It shares the machine with what it measures, so it does very little."""

import re
import select
import socket
import time
from collections import deque
from dataclasses import dataclass, field
from typing import IO

STALL_SECONDS = 30
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    data: bytes
    # What the answer must hold, and how long it must be at least.
    expect: bytes
    least_bytes: int = 0

    def check(self, reply: bytes | bytearray) -> None:
        if self.expect not in reply or len(reply) < self.least_bytes:
            raise RuntimeError(f"a wrong answer: {bytes(reply[:600])!r}")


@dataclass
class Result:
    seconds: float = 0
    latencies: list[float] = field(default_factory=list)

    @property
    def per_second(self) -> float:
        return len(self.latencies) / self.seconds


class _Caller:
    def __init__(self, port: int) -> None:
        self.sock = socket.socket()
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.connect(("127.0.0.1", port))

    def ask(self, request: Request) -> None:
        self.request, self.began, self.reply = request, time.perf_counter(), bytearray()
        self.total: int | None = None
        self.chunked = False
        self.sock.sendall(request.data)

    def read(self) -> bool:
        """Whether the answer is complete. A wrong answer ends the benchmark."""
        if not (data := self.sock.recv(1 << 18)):
            raise RuntimeError(f"the connection closed after {bytes(self.reply[:300])!r}")
        self.reply += data
        if self.total is None and not self.chunked and (end := self.reply.find(b"\r\n\r\n")) >= 0:
            length = _LENGTH.search(self.reply, 0, end)
            self.total, self.chunked = (end + 4 + int(length[1]), False) if length else (None, True)
        if not (self.reply.endswith(b"\r\n0\r\n\r\n") if self.chunked else len(self.reply) == self.total):
            return False
        self.request.check(self.reply)
        return True


def run(
    port: int, requests: list[Request], callers: int, seconds: float, *, reconnect: bool = False
) -> Result:
    """Each caller sends its next request when it has its answer, until time or requests run out."""
    result, waiting, todo = Result(), {}, iter(requests)
    began = time.perf_counter()
    with select.epoll() as poll:

        def go_on(caller: _Caller | None) -> None:
            request = next(todo, None) if time.perf_counter() - began < seconds else None
            if caller and (reconnect or request is None):
                del waiting[caller.sock.fileno()]
                caller.sock.close()
                caller = None
            if request is not None:
                if caller is None:
                    caller = _Caller(port)
                    waiting[caller.sock.fileno()] = caller
                    poll.register(caller.sock, select.EPOLLIN)
                caller.ask(request)

        for _ in range(callers):
            go_on(None)
        while waiting:
            if not (ready := poll.poll(STALL_SECONDS)):
                raise RuntimeError(f"no answer for {STALL_SECONDS} s")
            for caller in [waiting[fd] for fd, _ in ready]:
                if caller.read():
                    result.latencies.append(time.perf_counter() - caller.began)
                    go_on(caller)
    result.seconds = time.perf_counter() - began
    return result


def over_pipes(
    stdin: IO[bytes], stdout: IO[bytes], requests: list[Request], callers: int, seconds: float
) -> Result:
    """As `run`, for a child that answers in order."""
    result, asked, todo, began = Result(), deque(), iter(requests), time.perf_counter()
    while True:
        while (
            len(asked) < callers and time.perf_counter() - began < seconds and (request := next(todo, None))
        ):
            asked.append((request, time.perf_counter()))
            stdin.write(request.data)
            stdin.flush()
        if not asked:
            result.seconds = time.perf_counter() - began
            return result
        request, at = asked.popleft()
        request.check(stdout.readline())
        result.latencies.append(time.perf_counter() - at)
