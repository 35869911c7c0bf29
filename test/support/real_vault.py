"""A real Vault server on loopback, with raft storage, one user, and an audit log that counts for us."""

import json
import secrets
from contextlib import contextmanager

import httpx

from support.daemons import answers, daemon, listens
from support.waiting import free_port, wait_for
from tools import testbed

USER = "operator"
POLICY = """
path "kv/*" { capabilities = ["create", "read", "update", "delete", "list"] }
path "kv/forbidden" { capabilities = ["deny"] }
path "sys/storage/raft/snapshot" { capabilities = ["read"] }
"""


def vault_bin():
    return testbed.conda_env("vault", "vault=2.0.1") / "bin"


class Vault:
    def __init__(self, port, directory):
        self._port = port
        self.url = f"http://127.0.0.1:{port}"
        self.password = f"pw-{secrets.token_hex(12)}"
        self._audit = directory / "audit.log"
        self._root_token = ""

    @property
    def fields(self):
        return {"VAULT_ADDR": self.url, "USERNAME": USER, "PASSWORD": self.password}

    def api(self, method, path, **body):
        headers = {"X-Vault-Token": self._root_token}
        url = f"{self.url}/v1/{path}"
        reply = httpx.request(method, url, json=body or None, headers=headers, trust_env=False, timeout=60)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def set_up(self):
        made = self.api("PUT", "sys/init", secret_shares=1, secret_threshold=1)
        self._root_token = made["root_token"]
        self.api("PUT", "sys/unseal", key=made["keys"][0])
        wait_for(lambda: answers(self._port, "/v1/sys/health"))
        # Unhashed, so that the tests learn the minted tokens from Vault and not from the box.
        self.api(
            "PUT", "sys/audit/file", type="file", options={"file_path": str(self._audit), "log_raw": "true"}
        )
        self.api("POST", "sys/mounts/kv", type="kv")
        self.api("POST", "sys/auth/userpass", type="userpass")
        self.api("PUT", "sys/policies/acl/jobs", policy=POLICY)
        self.set_password(self.password)

    def set_password(self, password):
        self.api("POST", f"auth/userpass/users/{USER}", password=password, token_policies=["jobs"])

    def revoke_logins(self):
        self.api("PUT", f"sys/leases/revoke-prefix/auth/userpass/login/{USER}", sync=True)

    def responses(self, path):
        entries = map(json.loads, self._audit.read_text().splitlines())
        return [each for each in entries if each["type"] == "response" and each["request"]["path"] == path]

    def login_attempts(self):
        return len(self.responses(f"auth/userpass/login/{USER}"))

    def tokens(self):
        granted = (each["response"].get("auth") for each in self.responses(f"auth/userpass/login/{USER}"))
        return [auth["client_token"] for auth in granted if auth]


@contextmanager
def running_vault(directory):
    (directory / "raft").mkdir(parents=True)
    port, cluster = free_port(), f"127.0.0.1:{free_port()}"
    vault = Vault(port, directory)
    config = {
        "storage": {
            "raft": {"path": str(directory / "raft"), "node_id": "only", "performance_multiplier": 1}
        },
        "listener": {
            "tcp": {"address": f"127.0.0.1:{port}", "cluster_address": cluster, "tls_disable": True}
        },
        "api_addr": vault.url,
        "cluster_addr": f"https://{cluster}",
        "disable_mlock": True,
    }
    (directory / "server.json").write_text(json.dumps(config))
    argv = [vault_bin() / "vault", "server", f"-config={directory / 'server.json'}"]
    env = {"CHECKPOINT_DISABLE": "1", "HOME": str(directory)}
    with daemon(argv, directory / "server.log", lambda: listens(port), env=env):
        vault.set_up()
        yield vault
