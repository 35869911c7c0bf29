"""The vendor's server. Its counters are the independent witness of what the box did and did not do."""

import json
import secrets
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

HERE = Path(__file__).parent
MAX_WAIT_SECONDS = 60
SHUTDOWN_POLL_SECONDS = 0.02


def write_provider(parent: Path) -> Path:
    """Make the provider directory `parent/acme`, with a CLI in it that any uid can run."""
    directory = parent / "acme"
    directory.mkdir(parents=True)
    directory.chmod(0o755)
    program = Path(shutil.copy(HERE / "acme.py", directory / "acme")).absolute()
    program.chmod(0o755)
    descriptor = (HERE / "provider.yaml").read_text()
    descriptor = descriptor.replace("program: acme", f"program: {json.dumps(str(program))}")
    (directory / "provider.yaml").write_text(descriptor)
    return directory


class FakeVendor:
    """`counts` has one entry for each command, accepted or not; `runs` has one for each start of the CLI."""

    def __init__(self) -> None:
        self.username = "operator"
        self.password = f"pw-{secrets.token_hex(12)}"
        self.accepts_logins = True
        self.counts: Counter[str] = Counter()
        self.runs: list[dict[str, Any]] = []
        self.tokens: list[str] = []
        # The `wait` command sets the first, and is answered once the second is set.
        self.waiting, self.release = threading.Event(), threading.Event()
        self._valid: set[str] = set()
        self._lock = threading.Lock()
        self._server = _Server(self)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[SHUTDOWN_POLL_SECONDS], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.release.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def fields(self) -> dict[str, str]:
        """An account, as `credsctl profile import` takes it."""
        return {"ACME_URL": self.url, "ACME_USER": self.username, "ACME_PASSWORD": self.password}

    def starts(self) -> int:
        return len(self.runs)

    def revoke(self) -> None:
        self._valid.clear()

    def answer(self, command: str, body: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        with self._lock:
            if command == "started":
                self.runs.append(body)
                return 200, {}
            self.counts[command] += 1
            if command == "login":
                known = (body["user"], body["password"]) == (self.username, self.password)
                return self._mint() if known and self.accepts_logins else (401, {})
            # As at a real vendor, a revoked token and a forbidden request look alike.
            if body["token"] not in self._valid or command == "forbidden":
                return 403, {}
            if command == "renew":
                self._valid.discard(body["token"])
                return self._mint()
        if command == "wait":
            self.waiting.set()
            self.release.wait(MAX_WAIT_SECONDS)
        return 200, {"user": self.username}

    def _mint(self) -> tuple[int, dict[str, Any]]:
        token = f"acme-{secrets.token_hex(16)}"
        self.tokens.append(token)
        self._valid.add(token)
        return 200, {"token": token}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, vendor: FakeVendor) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.vendor = vendor

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The box kills CLIs in mid-request, which is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, reply = self.server.vendor.answer(self.path.lstrip("/"), body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, format: str, *args: Any) -> None:
        """The counters are the log."""
