"""A real `stdio-box hold` in a process of its own, and clients that call it as jobs do.

with Holder(provider_dir) as holder:
    holder.account("acme/main", "default", **vendor.fields)
    with JobSocket(holder.attach("one")["socket"]) as job:
        assert job.text("whoami")
"""

import json
import shutil
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path

from stdiobox.cli import holderctl
from support import commands, providers
from support.box import BIN, Box
from support.waiting import wait_for

PATIENCE_SECONDS = 120
_DOOR_SETTINGS = ("BEARER_TOKEN", "IDENTITY_SECRET", "IDENTITY_AUDIENCE", "PUBLIC_BASE_URL", "COMMAND")


class Holder(Box):
    """With no provider it serves the fake child. Its home is short, for sockets, and any uid can enter it."""

    def __init__(self, *provider_dirs, options=(), env=None, inline=True, bin=BIN, **fake):
        home = Path(tempfile.mkdtemp(prefix="hold-", dir="/tmp"))
        home.chmod(0o755)
        unset = {f"BOX_{name}": None for name in _DOOR_SETTINGS}
        first = provider_dirs[0] if provider_dirs else None
        super().__init__(home, env=unset | (env or {}), provider_dir=first, bin=bin, **fake)
        self.providers = list(provider_dirs) or [home / "fake"]
        self.runtime = home / "rt"
        self.control = self.runtime / "holder.sock"
        self.options = [*(["--spawner", "inline"] if inline else []), *options]

    def __exit__(self, *_):
        if self.process:
            self.stop()
        shutil.rmtree(self.home)

    def command(self):
        return [self.bin / "stdio-box", "hold", "--runtime", self.runtime, *self.options, *self.providers]

    def start(self, **popen):
        self.argv = self.command()[1:]
        return super().start(**popen)

    def run(self):
        """For a start that is meant to fail."""
        return commands.run(self.command(), env=self.env)

    def account(self, profile, *subjects, **fields):
        name = profile.partition("/")[0]
        directory = next(each for each in self.providers if each.name == name)
        self.env |= {"BOX_PROVIDER": name, "BOX_PROVIDER_DIR": str(directory)}
        super().account(profile, *subjects, **fields)

    def ask(self, command, **params):
        """What `holderctl` would print, without its process. Raises Refusal."""
        return holderctl.ask(str(self.control), command, params)

    def holderctl(self, *arguments):
        """The exit status and the JSON of the real program."""
        argv = [self.bin / "holderctl", "--socket", self.control, *map(str, arguments)]
        done = commands.run(argv)
        assert "Traceback" not in done.stderr
        return done.returncode, json.loads(done.stdout or "null")

    def root(self, job_id):
        (root := self.home / "work" / job_id).mkdir(parents=True, exist_ok=True)
        return root

    def attach(self, job_id, **order):
        return self.ask("attach", **{"job_id": job_id, "job_root": str(self.root(job_id)), **order})

    def detach(self, job_id):
        return self.ask("detach", job_id=job_id)

    def rows(self, job_id, at_least):
        """The audit rows of that job's calls, oldest first, once there are so many."""

        def written():
            rows = [row | {"detail": json.loads(row["detail"] or "{}")} for row in self.audit()]
            rows = [row for row in rows if row["event"] != "admin" and row["detail"].get("job") == job_id]
            return len(rows) >= at_least and sorted(rows, key=lambda row: row["id"])

        return wait_for(written)

    def _answers(self):
        assert self.process.poll() is None, self.log()
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.control)) == 0


def write_remote(parent, url, tools=None):
    """A remote provider, by default with the fake child's tools."""
    server = {"remote": {"url": url, "auth": {"bearer": "FAKE_TOKEN"}}}
    token = providers.descriptor()["fields"][:1]
    variants = [{"name": "token", "fields": ["FAKE_TOKEN"], "checks": providers.TOOL_CHECK}]
    return providers.write_provider(
        parent, schema_version=2, name="far", server=server, fields=token, variants=variants, tools=tools
    )


class Talker:
    """JSON-RPC over a pair of byte streams."""

    def __init__(self, reader, writer):
        self._reader, self._writer, self._ids = reader, writer, count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def write(self, data):
        self._writer.write(data)
        self._writer.flush()

    def tell(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def send(self, method, params=None):
        self.tell(id=(id := next(self._ids)), method=method, params=params or {})
        return id

    def start_call(self, tool, arguments=None, **more):
        return self.send("tools/call", {"name": tool, "arguments": arguments or {}, **more})

    def read(self):
        """The next message, or None when the other side has closed."""
        try:
            return json.loads(self._reader.readline() or "null")
        except ConnectionResetError:
            return None

    def request(self, method, params=None):
        id, reply = self.send(method, params), self.read()
        assert reply["id"] == id, reply
        return reply

    def call(self, tool, arguments=None, **more):
        return self.request("tools/call", {"name": tool, "arguments": arguments or {}, **more})

    def text(self, tool, arguments=None):
        reply = self.call(tool, arguments)
        assert "result" in reply and not reply["result"].get("isError"), reply
        return reply["result"]["content"][0]["text"]

    def value(self, tool, arguments=None):
        return json.loads(self.text(tool, arguments))

    def error(self, tool, arguments=None):
        """The code and the reason of a JSON-RPC error."""
        return code_and_reason(self.call(tool, arguments))

    def tools(self):
        return [tool["name"] for tool in self.request("tools/list")["result"]["tools"]]


def code_and_reason(reply):
    assert "error" in reply, reply
    return reply["error"]["code"], reply["error"].get("data", {}).get("reason")


class JobSocket(Talker):
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        self.socket.settimeout(PATIENCE_SECONDS)
        super().__init__(self.socket.makefile("rb"), self.socket.makefile("wb", buffering=0))

    def write(self, data):
        self.socket.sendall(data)

    def close(self):
        for each in self._reader, self._writer, self.socket:
            each.close()


class BridgeProcess(Talker):
    def __init__(self, *argv):
        self.process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        super().__init__(self.process.stdout, self.process.stdin)

    def close(self):
        with self.process:
            self.process.kill()
