"""An administrator's desk: a store, a loopback vendor, and `credsctl` and the tools in this process."""

import base64
import io
import json
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

from stdiobox import settings
from stdiobox.accounts.context import AccountStore, Actor
from stdiobox.accounts.operations import Accounts
from stdiobox.accounts.router import Router
from stdiobox.accounts.routing import Caller
from stdiobox.cli.credsctl import main
from stdiobox.egress.outbound import Outbound
from stdiobox.front.creds_tools.dispatch import BoxFacts, CredsTools
from stdiobox.provider.loading import load_provider
from stdiobox.refusals import Refusal
from stdiobox.secret import Secret
from stdiobox.store.store import open_store
from stdiobox.wire import lossless_json
from support import providers
from support.stores import KEY, audit_rows
from support.web_vendor import Vendor

ADMIN = Caller("admin@example.com", rbac="enforce")
LOOPBACK_ALLOWED = {"BOX_ALLOW_HTTP_URLS": "true", "BOX_ALLOW_PRIVATE_URLS": "true"}
WEB_CHECK = {
    "method": "GET",
    "url": "{FAKE_URL}/me",
    "auth": {"basic": ["FAKE_USER", "FAKE_TOKEN"]},
    "headers": {"X-Org": "{FAKE_ORG}"},
    "expect_status": [200],
    "identity": "name",
}
DESCRIPTOR = {
    "fields": [
        {"name": "FAKE_URL", "type": "url", "secret": False, "hint": "The address"},
        {"name": "FAKE_USER", "type": "string", "secret": False, "hint": "The user"},
        {"name": "FAKE_ORG", "type": "string", "secret": False, "hint": "The organisation"},
        {"name": "FAKE_TOKEN", "type": "string", "secret": True, "hint": "The token", "max_length": 200},
    ],
    "variants": [
        {
            "name": "web",
            "fields": ["FAKE_URL", "FAKE_USER", "FAKE_ORG", "FAKE_TOKEN"],
            "checks": [{"http": WEB_CHECK}],
        },
        {"name": "token", "fields": ["FAKE_TOKEN"], "checks": providers.TOOL_CHECK},
        {"name": "reader", "fields": ["FAKE_USER"], "tools": ["who*"], "checks": providers.TOOL_CHECK},
    ],
}


def login_of(seen):
    return base64.b64decode(seen.headers["Authorization"].split()[1]).decode()


def answer(exchange):
    """Accepts tokens that begin with `good`. It echoes what it was sent, as careless vendors do."""
    user, _, token = login_of(exchange.seen).partition(":")
    if not token.startswith("good") or user == "nobody":
        exchange.reply({"error": f"{token} is wrong"}, 401)
    else:
        exchange.reply({"name": f"{token} {exchange.headers['Authorization']}" if user == "echo" else user})


@contextmanager
def open_vendor():
    with Vendor(answer, names=()) as vendor:
        yield vendor


def web_fields(vendor, **changes):
    return {"FAKE_URL": vendor.url, "FAKE_USER": "ann", "FAKE_ORG": "7", **changes}


def env_text(values):
    return "".join(f"{name}={value}\n" for name, value in values.items())


def link_token(result):
    return result["form_url"].rpartition("/")[2]


def write_private(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    path.chmod(0o600)
    return path


@dataclass
class Ran:
    code: int
    out: str
    err: str


def run_credsctl(environ, *arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            code = main.run([str(each) for each in arguments], environ)
        except SystemExit as left:
            code = left.code
    out.flush()
    return Ran(code, out.buffer.getvalue().decode(), err.getvalue())


class Desk:
    def __init__(self, home, env=None, resolver=None, **descriptor):
        self.home = home
        directory = providers.write_provider(home, **DESCRIPTOR | descriptor)
        self.env = {
            "BOX_PROVIDER": "fake",
            "BOX_PROVIDER_DIR": str(directory),
            "BOX_DATA_DIR": str(home / "data"),
            "BOX_STORE_KEY": KEY.reveal(),
            "BOX_PUBLIC_BASE_URL": "https://box.example.com",
            **(LOOPBACK_ALLOWED if env is None else env),
        }
        loaded, provider = settings.load(self.env), load_provider(directory)
        self.store = open_store(loaded)
        self.accounts = Accounts(AccountStore(self.store, provider, loaded, Outbound(loaded, resolver)))
        self.directory = Router(self.store, provider)
        self.tools = CredsTools(
            self.accounts, self.directory, lambda: BoxFacts("key", "shared_uid", "off", ())
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.close()

    async def tool(self, tool, caller=ADMIN, /, **arguments):
        name = f"creds_{tool}"
        result = await self.tools.run(name, arguments, caller, Actor(caller.sub, "jti-1", name))
        return json.loads(lossless_json.dumps(result))

    async def refused(self, tool, caller=ADMIN, /, **arguments):
        with pytest.raises(Refusal) as caught:
            await self.tool(tool, caller, **arguments)
        return caught.value

    async def submit(self, link, token):
        return await self.accounts.links.submit(link_token(link), {"FAKE_TOKEN": Secret(token)})

    async def enrol(self, name, fields, token="good-one"):
        await self.submit(await self.tool("profile_create", name=name, variant="web", fields=fields), token)

    def credsctl(self, *arguments, env=None):
        return run_credsctl(self.env | (env or {}), *arguments)

    def json(self, *arguments, env=None):
        ran = self.credsctl(*arguments, "--json", env=env)
        printed = json.loads(ran.out)
        assert (printed["code"], printed["ok"]) == (ran.code, ran.code == 0)
        return printed

    def result(self, *arguments, env=None):
        printed = self.json(*arguments, env=env)
        assert printed["error"] is None, printed
        return printed["result"]

    def failure(self, *arguments, env=None):
        printed = self.json(*arguments, env=env)
        return printed["code"], printed["error"]["id"]

    def env_file(self, **values):
        return write_private(self.home / "account.env", env_text(values))

    def put(self, name, token="good-one"):
        return self.result(
            "profile", "import", f"fake/{name}", "--from-file", self.env_file(FAKE_TOKEN=token)
        )

    def profile(self, name):
        with self.store.read() as tx:
            return tx.profiles.get(f"fake/{name}")

    def token(self, name):
        with self.store.read() as tx:
            unsealed = tx.secrets.open(f"fake/{name}")
        return unsealed and unsealed.values["FAKE_TOKEN"].reveal()

    def bindings(self):
        with self.store.read() as tx:
            return [(each.subject, each.profile_id, each.position) for each in tx.bindings.all("fake")]

    def revision(self):
        with self.store.read() as tx:
            return tx.revision

    def audit(self):
        return audit_rows(self.store)
