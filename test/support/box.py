"""A real box in a process of its own, and a client that calls it as the door does.

with Box(tmp_path) as box:
    box.account("fake/shared", "default", FAKE_TOKEN="token-one")
    assert box.value("whoami")["pid"]
"""

import http.client
import json
import os
import sqlite3
import time
import uuid
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import jwt

from support import commands, providers
from support.commands import BIN
from support.waiting import free_port, wait_for

BEARER = "bearer-" + "b" * 32
IDENTITY_SECRET = "identity-" + "i" * 32
STORE_KEY = "store-" + "k" * 32
AUDIENCE = "fakebox"
STATELESS = "2026-07-28"
ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": STATELESS,
    "io.modelcontextprotocol/clientCapabilities": {},
}


def sign(tool, sub="ann@example.com", *, secret=IDENTITY_SECRET, header=None, **changes):
    """An assertion as the door makes it. A claim that is changed to None is left out."""
    now = int(time.time())
    claims = {"aud": AUDIENCE, "sub": sub, "iat": now, "exp": now + 240, "jti": uuid.uuid4().hex}
    claims |= {"mcp_method": "tools/call", "mcp_target": tool, "rbac": "enforce", **changes}
    present = {name: value for name, value in claims.items() if value is not None}
    return jwt.api_jws.encode(
        json.dumps(present).encode(), secret, "HS256", {"typ": "keystone-identity+jwt", **(header or {})}
    )


def tool_request(tool, arguments=None, *, id=1, meta=None, stateless=False, token=None, **claims):
    """The body and the headers of one signed call."""
    params = {"name": tool, "arguments": arguments or {}}
    headers = {"X-Keystone-Identity": token or sign(tool, **claims)}
    if stateless:
        meta = {**ENVELOPE, **(meta or {})}
        headers |= {"MCP-Protocol-Version": STATELESS, "Mcp-Method": "tools/call", "Mcp-Name": tool}
    if meta:
        params["_meta"] = meta
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}, headers


def refusal(result):
    assert result.get("isError") is True, result
    return json.loads(result["content"][0]["text"])


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def messages(self):
        if self.headers.get_content_type() != "text/event-stream":
            return [json.loads(self.body)]
        return [json.loads(line[5:]) for line in self.body.splitlines() if line.startswith(b"data:")]

    def json(self):
        return self.messages()[-1]


class Box:
    """`env` adds or replaces settings; None removes one. Without `provider_dir` it serves the fake child."""

    def __init__(
        self, home, *, env=None, provider_dir=None, child_mode="", argv=("serve",), bin=BIN, **descriptor
    ):
        self.home, self.argv, self.bin = Path(home), argv, bin
        self.home.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None
        settings = {
            "BOX_BEARER_TOKEN": BEARER,
            "BOX_IDENTITY_SECRET": IDENTITY_SECRET,
            "BOX_IDENTITY_AUDIENCE": AUDIENCE,
            "BOX_PUBLIC_BASE_URL": "https://box.example.com",
            "BOX_STORE_KEY": STORE_KEY,
            "BOX_COMMAND": providers.COMMAND,
            "BOX_HOST": "127.0.0.1",
            "BOX_PORT": str(self.port),
            **{f"BOX_{name.upper()}_DIR": str(self.home / name) for name in ("data", "cache", "run")},
        }
        if provider_dir is None:
            static_env = {"CHILD_MODE": child_mode, "CHILD_JOURNAL": str(self.home / "child.jsonl")}
            provider_dir = providers.write_provider(self.home, static_env=static_env, **descriptor)
            settings |= {"BOX_DEBUG": "1", "BOX_CHILD_ARGV_OVERRIDE": str(providers.write_program(self.home))}
        settings |= {"BOX_PROVIDER": provider_dir.name, "BOX_PROVIDER_DIR": str(provider_dir), **(env or {})}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("BOX_")}
        self.env = {name: str(value) for name, value in (inherited | settings).items() if value is not None}

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self, **popen):
        with (self.home / "box.log").open("ab") as log:
            self.process = commands.start([self.bin / "stdio-box", *self.argv], log, env=self.env, **popen)
        try:
            wait_for(self._answers, 300)
        except BaseException:
            self.process.kill()
            raise
        return self

    def stop(self):
        """Ends it as Docker does, and gives its exit status."""
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def log(self):
        return (self.home / "box.log").read_text()

    def events(self, event):
        lines = (json.loads(line) for line in self.log().split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"].startswith(event)]

    def seen(self, **wanted):
        """The entries of the fake children's own journal that have these values."""
        path = self.home / "child.jsonl"
        entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [entry for entry in entries if wanted.items() <= entry.items()]

    def credsctl(self, *arguments, stdin="", check=True):
        argv = [self.bin / "credsctl", "--json", *map(str, arguments)]
        done = commands.run(argv, stdin, env=self.env)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)["result"] if check else json.loads(done.stdout)

    def account(self, profile, *subjects, unchecked=False, **fields):
        """Import or rotate a profile without a check, and bind the subjects to it.

        Unless it is to stay `unchecked`, it counts as checked, so that no check adds to a test's own calls.
        """
        text = "".join(f"{name}={value}\n" for name, value in fields.items())
        self.credsctl("profile", "import", profile, "--from-file", "-", "--no-check", stdin=text)
        if not unchecked:
            self._sql(f"UPDATE profiles SET last_check_ok = 1 WHERE id = '{profile}'")
        for subject in subjects:
            self.credsctl("bind", subject, profile, "--replace")

    def _sql(self, statement):
        """Does nothing to a store that is out of the test's reach, as in a container."""
        if url := self.env.get("BOX_STORE_URL"):
            import psycopg

            with psycopg.connect(url) as database:
                database.execute(statement)
        elif (path := Path(self.env.get("BOX_DATA_DIR", self.home), "box.sqlite3")).exists():
            with closing(sqlite3.connect(path, timeout=60)) as database, database:
                database.execute(statement)

    def audit(self, *arguments):
        return self.credsctl("audit", *arguments)["events"]

    def send(self, body=None, headers=None, *, method="POST", path="/mcp"):
        """Send a request and return its open connection. A header that is None is left out."""
        usual = {
            "Authorization": f"Bearer {BEARER}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        try:
            connection.request(
                method, path, data, {k: v for k, v in (usual | (headers or {})).items() if v is not None}
            )
        except OSError:
            connection.close()
            raise
        return connection

    def request(self, body=None, headers=None, **where):
        with closing(self.send(body, headers, **where)) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.request(None, {"Authorization": None, **(headers or {})}, method="GET", path=path)

    def call(self, tool, arguments=None, **how):
        """The tool's result. `how` is as for `tool_request`."""
        reply = self.request(*tool_request(tool, arguments, **how))
        assert reply.status == 200, reply
        return reply.json()["result"]

    def value(self, tool, arguments=None, **how):
        result = self.call(tool, arguments, **how)
        assert not result.get("isError"), result
        return result["structuredContent"]

    def refusal(self, tool, arguments=None, **how):
        return refusal(self.call(tool, arguments, **how))

    def _answers(self):
        assert self.process.poll() is None, self.log()
        try:
            return self.get("/healthz").status
        except ConnectionError:
            return None
