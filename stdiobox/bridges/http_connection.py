"""Blocking HTTP/1.1 connections to one origin, over h11, which another thread can hang up."""

import select
import socket
import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from stdiobox.bridges.stdio import READ_BYTES

CONNECT_SECONDS = 30
MAX_HEAD_BYTES = 64 * 1024
MAX_KEPT_CONNECTIONS = 8
# Shorter than the idle limit of the box's own listeners, so that they never close one as it is reused.
KEPT_SECONDS = 20
# Most servers end a stream right after its answer. Waiting for that saves the next call a TLS handshake.
LAST_CHUNK_SECONDS = 0.02


class HttpFault(Exception):
    """The exchange failed. The text is fit to show."""


def origin_of(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.kept_until = 0.0
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)

    def ask(self, method: str, target: str, headers: Mapping[str, str], body: bytes = b"") -> h11.Response:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        head = h11.Request(method=method, target=target, headers=encoded)
        events = [head, h11.Data(body), h11.EndOfMessage()] if body else [head, h11.EndOfMessage()]
        self.socket.sendall(b"".join(self._http.send(event) or b"" for event in events))
        while isinstance(event := self._next_event(), h11.InformationalResponse):
            pass
        if not isinstance(event, h11.Response):
            raise ConnectionResetError
        return event

    def body(self) -> Iterator[bytes]:
        while isinstance(event := self._next_event(), h11.Data):
            yield bytes(event.data)

    def recycle(self) -> bool:
        """Get ready for another request, if the reply ends at once."""
        deadline = time.monotonic() + LAST_CHUNK_SECONDS
        with suppress(h11.ProtocolError, OSError):
            self.socket.settimeout(LAST_CHUNK_SECONDS)
            while self._http.their_state is h11.SEND_BODY and time.monotonic() < deadline:
                self._next_event()
            self.socket.settimeout(None)
            self._http.start_next_cycle()
            return True
        return False

    def is_stale(self) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return time.monotonic() > self.kept_until or bool(poll.poll(0))

    def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(self.socket.recv(READ_BYTES))
        return event


class CancelHandle:
    """The connection that one message is using, for whoever wants to cancel it."""

    def __init__(self) -> None:
        self.hung_up = threading.Event()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None

    def hang_up(self) -> None:
        with self._lock:
            self.hung_up.set()
            if self._socket is not None:
                # The plain method: SSLSocket's own would pull the TLS state from under the reading thread.
                with suppress(OSError):
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    @contextmanager
    def using(self, connection: Connection) -> Iterator[None]:
        with self._lock:
            if self.hung_up.is_set():
                raise HttpFault("The request was cancelled.")
            self._socket = connection.socket
        try:
            yield
        finally:
            with self._lock:
                self._socket = None


class Pool:
    def __init__(self, url: str, proxy: str | None) -> None:
        self._scheme, self._host, self._port = origin_of(url)
        self.authority = urlsplit(url).netloc.encode("idna").decode()
        self._proxy = urlsplit(proxy) if proxy else None
        self._kept: list[Connection] = []
        self._lock = threading.Lock()

    @contextmanager
    def connection(self, line: CancelHandle) -> Iterator[Connection]:
        """Faults inside the block become HttpFault. A reply that is left unfinished is hung up on."""
        connection = None
        try:
            connection = self._take_kept() or self._open()
            with line.using(connection):
                yield connection
            if not line.hung_up.is_set() and connection.recycle() and self._keep(connection):
                connection = None
        except h11.ProtocolError:
            raise HttpFault(f"The answer from {self.authority} was cut short or is not HTTP/1.1.") from None
        except OSError as error:
            reason = error.strerror or type(error).__name__
            raise HttpFault(f"The connection to {self.authority} failed: {reason}.") from None
        finally:
            if connection is not None:
                connection.socket.close()

    def _take_kept(self) -> Connection | None:
        with self._lock:
            while self._kept:
                if not (connection := self._kept.pop()).is_stale():
                    return connection
                connection.socket.close()
        return None

    def _keep(self, connection: Connection) -> bool:
        with self._lock:
            if len(self._kept) >= MAX_KEPT_CONNECTIONS:
                return False
            connection.kept_until = time.monotonic() + KEPT_SECONDS
            self._kept.append(connection)
            return True

    def _open(self) -> Connection:
        address = (self._proxy.hostname, self._proxy.port or 80) if self._proxy else (self._host, self._port)
        sock = socket.create_connection(address, CONNECT_SECONDS)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._tunnel(sock)
            if self._scheme == "https":
                sock = self._trust.wrap_socket(sock, server_hostname=self._host)
        except BaseException:
            sock.close()
            raise
        # A call lasts until its sender cancels it.
        sock.settimeout(None)
        return Connection(sock)

    def _tunnel(self, sock: socket.socket) -> None:
        if self._proxy is None:
            return
        host = f"[{self._host}]" if ":" in self._host else self._host.encode("idna").decode()
        login = b64encode(unquote_to_bytes(f"{self._proxy.username}:{self._proxy.password}")).decode()
        headers = {"Host": f"{host}:{self._port}", "Proxy-Authorization": f"Basic {login}"}
        answer = Connection(sock).ask("CONNECT", headers["Host"], headers)
        if answer.status_code != 200:
            raise HttpFault(f"HTTP {answer.status_code}: {answer.reason.decode('latin-1')}.")

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        return ssl.create_default_context()
