"""`stdio-box dev` as a person runs it: in a state directory of its own, with no BOX_* settings."""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx

from support import commands, providers
from support.box import BIN
from support.daemons import daemon

RUN_TIMEOUT_SECONDS = 280


@dataclass(frozen=True)
class Serving:
    """What a running `dev` has printed, read as a person would."""

    process: subprocess.Popen
    text: str

    @property
    def config(self):
        (server,) = json.loads(re.search(r"(?ms)^\{$.*?^\}$", self.text)[0])["mcpServers"].values()
        return server

    @property
    def port(self):
        return urlsplit(self.config["url"]).port

    @property
    def token(self):
        return self.config["headers"]["Authorization"].removeprefix("Bearer ")

    @property
    def link(self):
        return re.search(r"http://localhost:\d+/creds/\S+", self.text)[0]

    def post(self, tool, headers=None):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool}}
        headers = self.config["headers"] | (headers or {})
        return httpx.post(
            self.config["url"], json=message, headers=headers, trust_env=False, verify=False, timeout=120
        )

    def value(self, tool, headers=None):
        return self.post(tool, headers).json()["result"]["structuredContent"]


class Dev:
    """`popen` goes to every process that is started."""

    def __init__(self, home, provider, *, env=None, bin=BIN, **popen):
        self.home, self.provider, self.bin = home, str(provider), bin
        self.state = home / "state/stdio-box"
        # A cache that these variables name may be closed to the user that a test runs as.
        left_out = ("BOX_", "UV_CACHE_DIR", "XDG_CACHE_HOME")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
        self.env = inherited | {"XDG_STATE_HOME": str(home / "state"), **(env or {})}
        self.popen = {"env": self.env, "cwd": home, **popen}

    @classmethod
    def of_fake(cls, home, env=None, **descriptor):
        child = {"BOX_DEBUG": "1", "BOX_CHILD_ARGV_OVERRIDE": str(providers.write_program(home))}
        return cls(home, providers.write_provider(home, **descriptor), env=child | (env or {}))

    def run(self, *arguments):
        return self._run("stdio-box", "dev", self.provider, *arguments)

    def credsctl(self, *arguments, stdin=""):
        done = self._run("credsctl", "--dev", self.provider, "--json", *arguments, stdin=stdin)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)["result"]

    @contextmanager
    def serving(self, *arguments):
        log, argv = self.home / "dev.log", [self.bin / "stdio-box", "dev", self.provider, *arguments]
        with daemon(argv, log, lambda: "Ctrl-C" in log.read_text(), **self.popen) as process:
            yield Serving(process, log.read_text())

    def _run(self, program, *arguments, stdin=""):
        return commands.run([self.bin / program, *arguments], stdin, RUN_TIMEOUT_SECONDS, **self.popen)
