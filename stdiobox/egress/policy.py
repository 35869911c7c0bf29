"""What one instance may reach, and where its secrets may go. No I/O."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from stdiobox.egress import credentials, paths
from stdiobox.egress.addresses import DEFAULT_PORTS, Origin, Url, UrlRefused, matches, parse_url, refused
from stdiobox.egress.channel import Headers
from stdiobox.egress.client import Request
from stdiobox.egress.credentials import Credential, HeaderSwap
from stdiobox.provider.account import Account
from stdiobox.provider.descriptor import Egress, SwapRule, fill, references

# Frameworks let these replace the method, the path or the host that the rule was matched against.
_OVERRIDES = frozenset(
    b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url"
    b" x-forwarded-host".split()
)


@dataclass(frozen=True)
class Destination:
    origin: Origin
    # The variant's host patterns, when the address comes from one of its fields.
    allowed_hosts: tuple[str, ...] = ()
    # Whether a secret may go there. The proxy must then read every request to it.
    swaps: bool = False


@dataclass(frozen=True)
class Permit:
    """A request may go there, once each of the credentials has been applied to it."""

    destination: Destination
    credentials: tuple[Credential, ...] = ()


@dataclass(frozen=True)
class _Pin:
    rule: SwapRule
    destination: Destination
    prefix: paths.Prefix

    @property
    def header(self) -> bytes:
        return self.rule.header.lower().encode()

    def covers(self, method: bytes, target: bytes) -> bool:
        methods = self.rule.methods
        return (not methods or method.decode() in methods) and paths.is_within(target, self.prefix)


class Policy:
    def __init__(self, egress: Egress, account: Account, given: Mapping[str, str] | None = None) -> None:
        """`given` holds placeholders, by field, to use instead of new ones."""
        real = account.revealed()
        rules = [rule for rule in egress.swap if real.get(rule.field)]
        # A field with a rule is hidden even if the rule's address turns out to be unusable.
        minted = {rule.field: _mint(rule.field, rules, real) for rule in rules}
        self._placeholders = {field: (given or {}).get(field, new) for field, new in minted.items()}
        self.values = real | self._placeholders
        self._own = {value.encode() for value in self.values.values()}
        self._keyring = account.keyring
        self._pins = [
            _Pin(rule, Destination(url.origin, hosts, swaps=True), paths.prefix_of(url.target.encode()))
            for rule in rules
            for url, hosts in _located(rule.to, account)
        ]
        self._patterns = [entry for entry in egress.hosts if "/" not in entry and not references(entry)]
        self._listed = [pin.destination for pin in self._pins] + [
            Destination(url.origin, hosts)
            for entry in egress.hosts
            if entry not in self._patterns
            for url, hosts in _located(entry, account)
        ]

    def destination(self, host: str, port: int) -> Destination:
        """What a CONNECT to this host and port means. It names no scheme."""
        for listed in self._listed:
            if (listed.origin.host, listed.origin.port) == (host, port):
                return listed
        origin = Origin("https", host, port)
        if port == DEFAULT_PORTS["https"] and matches(host, self._patterns):
            return Destination(origin)
        raise refused(f"{origin.endpoint} is not listed under egress in the provider's box.yaml")

    def judge(self, request: Request) -> Permit:
        """Raises Blocked. It looks at no secret."""
        origin = request.origin
        destination = self.destination(origin.host, origin.port)
        if destination.origin != origin:
            raise refused(f"{origin.endpoint} is listed for {destination.origin.scheme} only")
        if not destination.swaps:
            return Permit(destination)
        here = [pin for pin in self._pins if pin.destination.origin == origin]
        covering = [pin for pin in here if pin.covers(request.method, request.target)]
        if not covering:
            raise refused(f"the path or the method is outside the swap rule for {origin.endpoint}")
        guarded = {pin.header for pin in here}
        _check_header_names(request.headers, guarded)
        return Permit(destination, tuple(self._swap(header, covering) for header in guarded))

    def stand_ins(self) -> tuple[tuple[bytes, bytes], ...]:
        """Each value that a swapped field has had, with its placeholder."""
        known = (pair for pair in self._keyring.revealed() if pair[0] in self._placeholders)
        return tuple((secret.encode(), self._placeholders[field].encode()) for field, secret in known)

    def _swap(self, header: bytes, pins: list[_Pin]) -> Credential:
        fields = [pin.rule.field for pin in pins if pin.header == header]
        due = {self._placeholders[field].encode(): field for field in fields}
        return HeaderSwap(header, due, self._own, self._keyring)


def address(template: str, values: Mapping[str, str]) -> str:
    """A destination, in which a url field stands as it was entered. A path after it replaces its query."""
    if not template.endswith("}"):
        values = {name: re.split("[?#]", value)[0].rstrip("/") for name, value in values.items()}
    return fill(template, values)


def _mint(field: str, rules: list[SwapRule], real: Mapping[str, str]) -> str:
    prefixes = [prefix for rule in rules if rule.field == field for prefix in rule.keep_prefixes]
    return credentials.mint(real[field], prefixes)


def _located(template: str, account: Account) -> Iterator[tuple[Url, tuple[str, ...]]]:
    """The template's URL and the host patterns that bind it; nothing if this account gives it none."""
    try:
        url = parse_url(address(template, account.revealed()))
    except (KeyError, ValueError, UrlRefused):
        return
    yield url, account.variant.allowed_hosts if references(template) else ()


def _check_header_names(headers: Headers, guarded: set[bytes]) -> None:
    # CGI-style servers read `A_B` as `A-B`.
    names = [name.lower().replace(b"_", b"-") for name, _ in headers]
    if _OVERRIDES.intersection(names):
        raise refused("the request has a header that would override its method, path or host")
    for header in guarded:
        exact = sum(name.lower() == header for name, _ in headers)
        if exact > 1 or names.count(header.replace(b"_", b"-")) > exact:
            raise refused(f"the request has a second or misspelt {header.decode()} header")
