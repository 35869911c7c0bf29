"""Real Gitea on loopback, with a few people, a public repository and one OAuth app."""

import os
import pwd
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from support.daemons import answers, daemon
from support.waiting import free_port
from tools import testbed

OWNER, REPOSITORY = "owner", "plans"
PASSWORD = "a-long-password-1"
COMMAND_TIMEOUT_SECONDS = 180
CONFIG = """\
WORK_PATH = {home}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
PATH = {home}/gitea.db
[security]
INSTALL_LOCK = true
[cron.update_checker]
ENABLED = false
[oauth2]
ACCESS_TOKEN_EXPIRATION_TIME = {token_seconds}
INVALIDATE_REFRESH_TOKENS = true
"""


@dataclass(frozen=True)
class Gitea:
    url: str
    home: Path

    def api(self, method, path, **json):
        """As the repository's owner."""
        reply = self._request(method, path, json=json or None, auth=(OWNER, PASSWORD))
        assert reply.is_success, reply.text
        return reply.json()

    def accepts(self, token):
        return self._request("GET", "/user", headers={"Authorization": f"token {token}"}).is_success

    def oauth_app(self, callback):
        """The box's settings for it."""
        app = {"name": "Company agents", "redirect_uris": [callback], "confidential_client": True}
        made = self.api("POST", "/user/applications/oauth2", **app)
        return {"BOX_OAUTH_CLIENT_ID": made["client_id"], "BOX_OAUTH_CLIENT_SECRET": made["client_secret"]}

    def tokens_issued(self):
        """By each person's name, as Gitea has counted."""
        with closing(sqlite3.connect(f"file:{self.home}/gitea.db?mode=ro", uri=True, timeout=60)) as database:
            return dict(
                database.execute("SELECT name, counter FROM oauth2_grant JOIN user ON user.id = user_id")
            )

    def _request(self, method, path, **how):
        return httpx.request(method, f"{self.url}/api/v1{path}", trust_env=False, timeout=120, **how)


@contextmanager
def real_gitea(people, token_seconds):
    programs, nobody, port = (
        testbed.conda_env("gitea", "gitea=1.25.5") / "bin",
        pwd.getpwnam("nobody"),
        free_port(),
    )
    # Gitea refuses to run as root, and nobody can enter pytest's directories.
    with tempfile.TemporaryDirectory(prefix="gitea-") as name:
        home = Path(name)
        (home / "app.ini").write_text(CONFIG.format(home=home, port=port, token_seconds=token_seconds))
        for path in (home, home / "app.ini"):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
        env = {"PATH": f"{programs}:/usr/bin:/bin", "HOME": name, "USER": "nobody"}
        as_nobody = {"user": nobody.pw_uid, "group": nobody.pw_gid, "env": env, "cwd": home}
        gitea = [programs / "gitea", "--config", home / "app.ini"]
        first = ["--admin", "--username", OWNER, "--email", f"{OWNER}@example.com", "--password", PASSWORD]
        for command in (["migrate"], ["admin", "user", "create", *first]):
            done = subprocess.run(
                [*gitea, *command], capture_output=True, timeout=COMMAND_TIMEOUT_SECONDS, **as_nobody
            )
            assert done.returncode == 0, done.stdout + done.stderr
        with daemon([*gitea, "web"], home / "gitea.log", lambda: answers(port, "/api/healthz"), **as_nobody):
            running = Gitea(f"http://127.0.0.1:{port}", home)
            for person in people:
                details = {"username": person, "email": f"{person}@example.com", "password": PASSWORD}
                running.api("POST", "/admin/users", must_change_password=False, **details)
            running.api("POST", "/user/repos", name=REPOSITORY)
            yield running
