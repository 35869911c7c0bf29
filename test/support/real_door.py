"""The real Keystone door, with its redis, in front of one box."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from support.daemons import answers, daemon, listens
from support.waiting import free_port
from tools import testbed

COMMAND_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Upstream:
    """A box as the door's registry describes it."""

    name: str
    namespace: str
    url: str
    bearer: str
    identity_secret: str


@dataclass(frozen=True)
class RealDoor:
    url: str
    program: Path
    env: dict

    def service_account(self, name, role):
        """Make the account, and return the key that its client sends as a bearer."""
        self._run("service-accounts", "add", "--name", name, "--role", role)
        return self.key_of(f"svc:{name}")

    def administrator(self):
        """The key of the person who may add others. The policy needs a role `administrator`."""
        self._run("users", "grant-admin", "--email", "admin@example.com")
        return self.key_of("admin@example.com")

    def key_of(self, subject):
        return json.loads(self._run("keys", "issue", "--subject", subject))["key"]

    def _run(self, *arguments):
        done = subprocess.run(
            [self.program, *arguments],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


@contextmanager
def real_door(home, upstream, policy):
    testbed.apt("redis-server")
    program = testbed.pip_env("door", "keystone-mcp-gateway==0.6.1") / "bin/keystone-mcp"
    port, redis_port = free_port(), free_port()
    env = _environment(home, upstream, policy, port, redis_port)
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(redis_port), "--save", ""]
    with ExitStack() as running:
        running.enter_context(daemon(redis, home / "redis.log", lambda: listens(redis_port)))
        running.enter_context(
            daemon([program, "serve"], home / "door.log", lambda: answers(port, "/readyz"), env=env)
        )
        yield RealDoor(f"http://127.0.0.1:{port}/mcp", program, env)


def _environment(home, upstream, policy, port, redis_port):
    own = f"UPSTREAM_{upstream.namespace.upper()}"
    entry = {
        "name": upstream.name,
        "url": upstream.url,
        "namespace": upstream.namespace,
        "enabled": True,
        "auth": {
            "bearer_env": f"KEYSTONE_MCP_{own}_BEARER",
            "identity_secret_env": f"KEYSTONE_MCP_{own}_IDENTITY_SECRET",
        },
    }
    (home / "upstreams.yaml").write_text(json.dumps({"schema_version": 1, "entries": [entry]}))
    (home / "policy.yaml").write_text(policy)
    settings = {
        "DEPLOYMENT_PROFILE": "local",
        "HOST": "127.0.0.1",
        "PORT": port,
        "BASE_URL": f"http://127.0.0.1:{port}",
        "HTTP_PATH": "/mcp",
        "REDIS_URL": f"redis://127.0.0.1:{redis_port}/0",
        "USERS_BACKEND": "local",
        "USERS_DB_URL": f"sqlite:///{home}/users.sqlite3",
        "RBAC_MODE": "enforce",
        "RBAC_POLICY_PATH": home / "policy.yaml",
        "RBAC_AUDIT_SUBJECT_SALT": "salt-" * 8,
        "UPSTREAMS_PATH": home / "upstreams.yaml",
        "UPSTREAM_ALLOW_INSECURE_HTTP": "true",
        "UPSTREAM_EGRESS_ALLOW_PRIVATE": "true",
        f"{own}_BEARER": upstream.bearer,
        f"{own}_IDENTITY_SECRET": upstream.identity_secret,
        "ENABLED_LOGIN_METHODS": "api_key",
        "PRIMARY_LOGIN_METHOD": "api_key",
        "SUPERADMIN_EMAIL": "admin@example.com",
    }
    basics = {"PATH": os.environ["PATH"], "HOME": str(home), "FASTMCP_CHECK_FOR_UPDATES": "off"}
    return basics | {f"KEYSTONE_MCP_{name}": str(value) for name, value in settings.items()}
