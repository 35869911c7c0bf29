"""Loopback stand-ins for a vendor's HTTP API, a company proxy, and a host that nobody may reach.

Each keeps its own record, so that tests count from the far side of the shield.
"""

import json
import select
import socket
import socketserver
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler

import trustme

CA = trustme.CA()
POLL_SECONDS = 0.01


def write_ca(directory):
    path = directory / "vendor-ca.pem"
    CA.cert_pem.write_to_path(str(path))
    return path


@dataclass
class Seen:
    method: str
    target: str
    headers: Message
    body: bytes

    def text(self):
        headers = "".join(f"{name}: {value}\n" for name, value in self.headers.items())
        return f"{self.method} {self.target}\n{headers}\n{self.body.decode('latin-1')}"


class Loopback(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.connections = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(POLL_SECONDS,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def verify_request(self, request, _address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.connections += 1
        return True


class Exchange(BaseHTTPRequestHandler):
    """What a vendor's `answer` function gets: the request as `seen`, and ways to reply."""

    protocol_version = "HTTP/1.1"

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._serve
        raise AttributeError(name)

    def _serve(self):
        self.seen = Seen(self.command, self.path, self.headers, self._body())
        self.server.seen.append(self.seen)
        self.server.answer(self)

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def reply(self, body=b"", status=200, headers=None):
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **(headers or {})}
        head = self._head(status, {"Content-Length": len(body), **(headers or {})})
        self.wfile.write(head + (b"" if self.command == "HEAD" else body))

    def begin(self, headers=None, status=200):
        self.wfile.write(self._head(status, {"Transfer-Encoding": "chunked", **(headers or {})}))

    def chunk(self, data):
        """An empty one ends the body."""
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def wait_for_hang_up(self):
        with suppress(OSError):
            self.rfile.read(1)
        self.close_connection = True
        self.server.hang_ups += 1

    def _head(self, status, headers):
        lines = [f"HTTP/1.1 {status} Reason", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode()

    def log_message(self, *_):
        pass


class Vendor(Loopback):
    """Speaks TLS for `names`, or plain HTTP if there are none. `answer` takes an Exchange."""

    def __init__(self, answer=lambda exchange: exchange.reply({}), names=("127.0.0.1", "localhost")):
        super().__init__(Exchange)
        self.answer, self.seen, self.hang_ups, self._tls = answer, [], 0, None
        self.url = f"{'https' if names else 'http'}://127.0.0.1:{self.port}"
        if names:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            CA.issue_cert(*names).configure_cert(self._tls)

    def finish_request(self, request, address):
        # Peers hang up in mid-message on purpose.
        with suppress(OSError, ValueError), self._secured(request) as connection:
            Exchange(connection, address, self)

    def _secured(self, request):
        return self._tls.wrap_socket(request, server_side=True) if self._tls else request


class CompanyProxy(Loopback):
    """Joins every CONNECT to one loopback port, whatever host it names."""

    def __init__(self, vendor_port, status=200):
        super().__init__(_Connect)
        self.vendor_port, self.status, self.asked = vendor_port, status, []


class _Connect(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.asked.append((self.path, self.headers["Proxy-Authorization"]))
        self.wfile.write(b"HTTP/1.1 %d Reason\r\n\r\n" % self.server.status)
        with socket.create_connection(("127.0.0.1", self.server.vendor_port)) as vendor, suppress(OSError):
            other = {vendor: self.connection, self.connection: vendor}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


class Bystander:
    """A TCP and a UDP port that are on no list. The kernel queues whatever arrives."""

    def __enter__(self):
        self._tcp, self._udp = socket.create_server(("127.0.0.1", 0)), socket.socket(type=socket.SOCK_DGRAM)
        self._udp.bind(("127.0.0.1", 0))
        self.tcp_port, self.udp_port = self._tcp.getsockname()[1], self._udp.getsockname()[1]
        return self

    def __exit__(self, *_):
        self._tcp.close()
        self._udp.close()

    def reached_by(self):
        ready = select.select([self._tcp, self._udp], [], [], 0)[0]
        return {"tcp" if each is self._tcp else "udp" for each in ready}
