"""Two jobs and a restart use a vendor's CLI with one login, and neither job sees it: `make demo-jobs`."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tools.fake_vendor import FakeVendor, write_provider

BIN = Path(sys.executable).parent
STEP_SECONDS = 120


class Demo:
    """Does what an operator would, with the installed commands, in a directory of its own."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.provider = write_provider(home)
        # Everything that a job was told or given.
        self.received: list[str] = []
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("BOX_")} | {
            "BOX_STORE_KEY": secrets.token_urlsafe(32),
            "BOX_DATA_DIR": str(home / "data"),
            "BOX_PROVIDER": "acme",
            "BOX_PROVIDER_DIR": str(self.provider),
            # The fake vendor is plain HTTP on loopback.
            "BOX_ALLOW_HTTP_URLS": "true",
            "BOX_ALLOW_PRIVATE_URLS": "true",
            "HOLDER_CONTROL_SOCKET": str(home / "run/holder.sock"),
        }

    def command(self, program: str, *arguments: object, stdin: str = "") -> str:
        argv = [str(BIN / program), *map(str, arguments)]
        self._show(program, *arguments)
        # A job's side gets none of the operator's settings.
        env = {} if program == "tool-mcp-bridge" else self.env
        done = subprocess.run(
            argv, env=env, input=stdin, capture_output=True, text=True, timeout=STEP_SECONDS
        )
        if done.returncode:
            sys.exit(f"{program} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    @contextmanager
    def daemon(self) -> Iterator[None]:
        # Inline, so that the demo runs alike for root and for anyone else.
        arguments = ["hold", "--runtime", self.home / "run", "--spawner", "inline", self.provider]
        self._show("stdio-box", *arguments, "&")
        argv = [str(BIN / "stdio-box"), *map(str, arguments)]
        with subprocess.Popen(argv, env=self.env, stderr=subprocess.PIPE, text=True) as daemon:
            try:
                assert daemon.stderr is not None
                log = []
                while '"event":"listening"' not in (line := daemon.stderr.readline()):
                    log.append(line or sys.exit("The daemon did not start:\n" + "".join(log)))
                yield
                self.command("holderctl", "shutdown")
            finally:
                daemon.terminate()

    def job(self, job_id: str, *calls: tuple[str, dict[str, str]]) -> None:
        (root := self.home / job_id).mkdir()
        (root / "note.txt").write_text(f"hello from {job_id}\n")
        attached = self.command("holderctl", "attach", "--job-id", job_id, "--job-root", root)
        requests = [
            {"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": {"name": name, "arguments": given}}
            for n, (name, given) in enumerate(calls)
        ]
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        output = self.command("tool-mcp-bridge", "--socket", json.loads(attached)["socket"], stdin=lines)
        replies = {reply["id"]: reply for reply in map(json.loads, output.splitlines())}
        for number, (name, given) in enumerate(calls):
            print(f"    {name} {json.dumps(given)}\n      -> {_gist(replies[number])}")
        files = {path.name: path.read_text() for path in sorted(root.iterdir())}
        print(f"    files: {json.dumps(files)}")
        self.received += [attached, output, *files.values()]
        self.command("holderctl", "detach", "--job-id", job_id)

    def _show(self, *words: object) -> None:
        print("$", " ".join(map(str, words)).replace(f"{self.home}/", ""), flush=True)


def _gist(reply: dict[str, Any]) -> str:
    if error := reply.get("error"):
        return f"error {error['code']} ({error['data']['reason']}): {error['message']}"
    return str(reply["result"]["content"][0]["text"].strip())


def main() -> int:
    # In /tmp, since a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="demo-", dir="/tmp") as home, FakeVendor() as vendor:
        demo = Demo(Path(home))
        print("# The operator enrols the account, once.")
        account = "".join(f"{name}={value}\n" for name, value in vendor.fields.items())
        demo.command("credsctl", "profile", "import", "acme/main", "--from-file", "-", stdin=account)
        demo.command("credsctl", "bind", "default", "acme/main")
        print("\n# A job converts a file, and may not leave its directory.")
        with demo.daemon():
            convert = ("upper", {"source": "note.txt", "target": "loud.txt"})
            escape = ("upper", {"source": "../data/box.sqlite3", "target": "store.txt"})
            demo.job("job-1", ("whoami", {}), convert, escape)
        print("\n# After a restart the login is resumed. This time the CLI prints its secrets.")
        with demo.daemon():
            demo.job("job-2", ("leak", {"target": "leak.txt"}))
    leaks = sum(secret in text for secret in (vendor.password, *vendor.tokens) for text in demo.received)
    print(f"\nLogins, as the vendor counted them: {vendor.counts['login']}")
    print(f"Secrets in what the jobs received: {leaks}")
    return 0 if (vendor.counts["login"], leaks) == (1, 0) else 1


if __name__ == "__main__":
    sys.exit(main())
