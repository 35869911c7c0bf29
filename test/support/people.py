"""A provider that people connect by themselves, at the fake authorization server, and their browsers."""

import re
from dataclasses import dataclass
from html import unescape
from urllib.parse import urlencode, urlsplit

import httpx

from support.box import Box
from support.desk import LOOPBACK_ALLOWED
from support.oauth_desk import CHECK, EGRESS, ENTRY

FIELDS = [
    {"name": "FAKE_URL", "type": "url", "secret": False, "hint": "The address"},
    {"name": "FAKE_USER", "type": "string", "secret": False, "hint": "Your user name"},
    {"name": "FAKE_ORG", "type": "string", "secret": False, "hint": "The organisation"},
    {"name": "FAKE_TOKEN", "type": "string", "secret": True, "hint": "The token"},
]
# `web` and `named` sign in; `named` and `pasted` have a field that is typed.
VARIANTS = {"web": [], "named": ["FAKE_USER", "FAKE_ORG"], "pasted": ["FAKE_USER"]}
DESCRIPTOR = {
    "fields": FIELDS,
    "variants": [
        {"name": name, "fields": ["FAKE_URL", *more, "FAKE_TOKEN"], "checks": [{"http": CHECK}]}
        for name, more in VARIANTS.items()
    ],
    "discovery": {"mode": "manual"},
    "box_yaml": {"schema_version": 1, "egress": EGRESS, "oauth": [ENTRY, ENTRY | {"variant": "named"}]},
}


def people_env(server):
    own = {
        "BOX_SELF_SERVICE": ",".join(VARIANTS),
        "BOX_FIELD_FAKE_URL": server.url,
        "BOX_FIELD_FAKE_ORG": "7",
    }
    return LOOPBACK_ALLOWED | server.env() | own


def people_box(home, server, env=None):
    return Box(home, env=people_env(server) | (env or {}), **DESCRIPTOR)


@dataclass
class Shown:
    url: str
    status: int
    headers: httpx.Headers
    html: str

    @property
    def text(self):
        return " ".join(unescape(re.sub(r"(?s)<style>.*</style>|<[^>]+>", "", self.html)).split())

    @property
    def sign_in(self):
        return self._found(r'<a id="continue" href="([^"]+)"')

    @property
    def code(self):
        return self._found(r'<code id="confirmation">([^<]+)</code>')

    @property
    def inputs(self):
        return re.findall(r'<input type="(?:text|password)"[^>]* name="(\w+)"', self.html)

    def _found(self, pattern):
        found = re.search(pattern, self.html)
        return found and unescape(found[1])


class Browser:
    """Keeps the box's cookie. Whatever host an address names, it asks the box on `port`."""

    _client = httpx.Client(
        trust_env=False,
        verify=False,
        timeout=120,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    )

    def __init__(self, port, server=None):
        self.port, self.server, self.cookie, self.shown = port, server, "", []

    def open(self, url, method="GET", headers=None, body=None):
        parts = urlsplit(url)
        local = parts._replace(scheme="http", netloc=f"127.0.0.1:{self.port}").geturl()
        sent = (headers or {}) | ({"Cookie": self.cookie} if self.cookie else {})
        reply = self._client.send(httpx.Request(method, local, headers=sent, content=body))
        self.cookie = reply.headers.get("set-cookie", self.cookie).partition(";")[0]
        self.shown.append(Shown(url, reply.status_code, reply.headers, reply.text))
        return self.shown[-1]

    def post(self, page, **fields):
        csrf, parts = re.search(r'name="csrf" value="(\w+)"', page.html)[1], urlsplit(page.url)
        headers = {
            "Origin": f"{parts.scheme}://{parts.netloc}",
            "Content-Type": "application/x-www-form-urlencoded",
        }
        return self.open(page.url, "POST", headers, urlencode({"csrf": csrf, **fields}))

    def consent(self, sign_in, user, **changes):
        """The address to which the vendor sends this user back."""
        return way_back(sign_in, self.server.consent(sign_in, user) | changes)

    def sign_in(self, link, user):
        return self.open(self.consent(self.open(link).sign_in, user))


def way_back(sign_in, query):
    return f"{httpx.URL(sign_in).params['redirect_uri']}?{urlencode(query)}"


def connect(box, server, sub, user):
    """All three steps. Gives what confirming answered."""
    link = box.value("creds_connect", sub=sub)["url"]
    return box.value("creds_connect", {"code": Browser(box.port, server).sign_in(link, user).code}, sub=sub)
