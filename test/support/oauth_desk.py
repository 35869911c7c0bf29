"""An administrator's desk whose provider signs in at the fake authorization server."""

import json
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import pytest
import trio

from stdiobox import settings
from stdiobox.accounts.checks import SKIPPED
from stdiobox.accounts.context import AccountStore, Actor
from stdiobox.accounts.fields import Values
from stdiobox.accounts.oauth.grant import Grant
from stdiobox.accounts.operations import Accounts
from stdiobox.egress.addresses import parse_url
from stdiobox.egress.client import HttpClient, Request
from stdiobox.egress.outbound import Outbound
from stdiobox.egress.policy import Policy
from stdiobox.egress.relay import Relay
from stdiobox.provider.loading import load_provider
from stdiobox.refusals import Refusal
from stdiobox.store.store import open_store
from support import providers
from support.box import Box
from support.desk import DESCRIPTOR, LOOPBACK_ALLOWED, Desk

ACTOR = Actor("admin@example.com")
CHECK = {
    "method": "GET",
    "url": "{FAKE_URL}/me",
    "auth": {"bearer": "FAKE_TOKEN"},
    "expect_status": [200],
    "identity": "name",
}
VARIANTS = [{"name": "web", "fields": ["FAKE_URL", "FAKE_ORG", "FAKE_TOKEN"], "checks": [{"http": CHECK}]}]
ENTRY = {"variant": "web", "field": "FAKE_TOKEN", "issuer": "{FAKE_URL}", "scopes": ["read", "write"]}
EGRESS = {"swap": [{"field": "FAKE_TOKEN", "to": "{FAKE_URL}"}]}
REMOTE = {
    "schema_version": 2,
    "server": {"remote": {"url": "{FAKE_URL}/mcp", "auth": {"bearer": "FAKE_TOKEN"}}},
}


def box_yaml(entry, egress=EGRESS):
    """A key of `entry` that is None is left out."""
    oauth = [{key: value for key, value in (ENTRY | entry).items() if value is not None}]
    return json.dumps({"schema_version": 1, "oauth": oauth} | ({"egress": egress} if egress else {}))


class OAuthDesk(Desk):
    """Two desks in one `home` are two replicas."""

    def __init__(self, home, server, /, entry=None, env=None, **descriptor):
        egress = None if "server" in descriptor else EGRESS
        write_provider(home, entry or {}, egress)
        given = oauth_env(server) | (env or {})
        super().__init__(home, given, **{"variants": VARIANTS, "discovery": {"mode": "manual"}} | descriptor)
        self.server, self.oauth = server, self.accounts.oauth
        self.variant = self.accounts.provider.variant("web")
        self.public = {"FAKE_URL": server.url, "FAKE_ORG": "7"}

    async def sign_in(self, user="ann"):
        begun = await self.oauth.begin(self.variant, self.public, "state-1")
        return await self.oauth.finish(begun.flow, self.server.consent(begun.url, user))

    async def connect(self, name="ann", *, age=0):
        """With an `age`, the box takes the token to be that many seconds old."""
        grant = await self.sign_in(name)
        if age:
            grant = replace(grant, issued_at=grant.issued_at - age, expires_at=grant.expires_at - age)
        await save_grant(self.accounts, f"fake/{name}", self.public, grant)
        return grant

    def grant(self, name="ann"):
        with self.store.read() as tx:
            return Grant.of_profile(tx, f"fake/{name}")

    def account(self, name="ann"):
        with self.store.read() as tx:
            return self.accounts.keyrings.open(tx, tx.profiles.get(f"fake/{name}"))

    def child(self, name="ann"):
        return Child(self.accounts, self.account(name), self.server.url)


def write_provider(home, entry, egress=EGRESS, **descriptor):
    shape = {"fields": DESCRIPTOR["fields"], "variants": VARIANTS, "discovery": {"mode": "manual"}}
    return providers.write_provider(home, box_yaml=json.loads(box_yaml(entry, egress)), **shape | descriptor)


def oauth_env(server):
    return LOOPBACK_ALLOWED | server.env() | {"BOX_FIELD_FAKE_URL": server.url}


def fetching_box(home, server, entry=None, egress=EGRESS, env=None):
    """A real box whose child answers every call with what the vendor's /me says."""
    directory = write_provider(home, entry or {}, egress)
    program = providers.write_program(home, Path(__file__).with_name("fetching_child.py"))
    child = {"BOX_DEBUG": "1", "BOX_CHILD_ARGV_OVERRIDE": program}
    return Box(home, provider_dir=directory, env=oauth_env(server) | child | (env or {}))


def connect_in(box, server, name, subject=None, *, url=None):
    """Sign in from outside a box, and bind `<name>@example.com` to the account."""
    loaded = settings.load(box.env | {"BOX_PUBLIC_BASE_URL": "https://box.example.com"})
    provider, public = load_provider(loaded.provider_dir), {"FAKE_URL": url or server.url, "FAKE_ORG": "7"}

    async def connect(accounts):
        begun = await accounts.oauth.begin(provider.variant("web"), public, "state")
        grant = await accounts.oauth.finish(begun.flow, server.consent(begun.url, name))
        await save_grant(accounts, f"fake/{name}", public, grant)

    with open_store(loaded) as store:
        trio.run(connect, Accounts(AccountStore(store, provider, loaded, Outbound(loaded))))
        with store.write() as tx:
            tx.bindings.put("fake", subject or f"user:{name}@example.com", f"fake/{name}", "test")


class Child:
    """What holds a placeholder, and sends it through the shield's relay."""

    def __init__(self, accounts, account, url):
        self.keyring, self._url, self._outbound = account.keyring, url, accounts.context.outbound
        self._policy = Policy(accounts.provider.egress, account)
        self.placeholder = self._policy.values["FAKE_TOKEN"]

    async def send(self, path="/me", body=b"", *, signed=True):
        """The status and the body. Raises Blocked."""
        url = parse_url(self._url + path)
        headers = [(b"Authorization", f"Bearer {self.placeholder}".encode())] if signed else []
        request = Request(b"POST" if body else b"GET", url.origin, url.target.encode(), headers, body)
        relay = Relay(self._policy, HttpClient(self._outbound, 60))
        async with aclosing(relay), relay.forward(request) as reply:
            return reply.status, await reply.read_all(2**24)

    async def works(self):
        return (await self.send())[0] == 200


async def refused(work, kind=Refusal):
    with pytest.raises(kind) as caught:
        await work
    return caught.value


async def save_grant(accounts, profile_id, public, grant):
    values = Values(accounts.provider.variant(grant.variant), public, grant.secrets)

    def write(change):
        change.save(change.get_or_add(profile_id, values.variant, public), values, SKIPPED, grant)

    await accounts.context.change(ACTOR, write)
