"""What one instance may reach, and where its secrets may go. No I/O."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from stdiobox.egress import paths, placeholders
from stdiobox.egress.addresses import DEFAULT_PORTS, Origin, Url, UrlRefused, matches, parse_url
from stdiobox.egress.channel import Headers
from stdiobox.provider.account import Account
from stdiobox.provider.descriptor import Egress, SwapRule, fill, references

# Frameworks let these replace the method, the path or the host that the rule was matched against.
_OVERRIDES = frozenset(
    b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url"
    b" x-forwarded-host".split()
)


class Blocked(Exception):
    """The shield's answer instead of the vendor's. `reason` holds nothing but our words and a host."""

    def __init__(self, status: int, code: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.code = code
        self.reason = reason


def refused(reason: str) -> Blocked:
    return Blocked(403, "egress_refused", reason)


@dataclass(frozen=True)
class Destination:
    origin: Origin
    # The variant's host patterns, when the address comes from one of its fields.
    allowed_hosts: tuple[str, ...] = ()
    # Whether a secret may go there. The proxy must then read every request to it.
    swaps: bool = False


@dataclass(frozen=True)
class Cleared:
    """A request that may go out, with the headers that it goes out with."""

    destination: Destination
    headers: Headers
    # Pairs of an encoded secret and what the child knows it as.
    encoded: tuple[tuple[bytes, bytes], ...] = ()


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
        real = account.values()
        rules = [rule for rule in egress.swap if real.get(rule.field)]
        # A field with a rule is hidden even if the rule's address turns out to be unusable.
        minted = {rule.field: _mint(rule.field, rules, real) for rule in rules}
        self._placeholders = {field: (given or {}).get(field, new) for field, new in minted.items()}
        self.values = real | self._placeholders
        self._own = {value.encode() for value in self.values.values()}
        self.secret_of = {each.encode(): real[field].encode() for field, each in self._placeholders.items()}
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

    def clear(self, origin: Origin, method: bytes, target: bytes, headers: Headers) -> Cleared:
        destination = self.destination(origin.host, origin.port)
        if destination.origin != origin:
            raise refused(f"{origin.endpoint} is listed for {destination.origin.scheme} only")
        if not destination.swaps:
            return Cleared(destination, headers)
        here = [pin for pin in self._pins if pin.destination.origin == origin]
        covering = [pin for pin in here if pin.covers(method, target)]
        if not covering:
            raise refused(f"the path or the method is outside the swap rule for {origin.endpoint}")
        _check_header_names(headers, {pin.header for pin in here})
        outgoing, encoded = [], []
        for name, value in headers:
            if any(pin.header == name.lower() for pin in here):
                swapped = self._swap(value, [pin for pin in covering if pin.header == name.lower()])
                value = swapped.value
                encoded += [swapped.encoded] if swapped.encoded else []
            outgoing.append((name, value))
        return Cleared(destination, outgoing, tuple(encoded))

    def _swap(self, value: bytes, pins: list[_Pin]) -> placeholders.Swapped:
        due = [self._placeholders[pin.rule.field].encode() for pin in pins]
        if swapped := placeholders.swap(value, {each: self.secret_of[each] for each in due}, self._own):
            return swapped
        if placeholders.holds_unknown(value, self.secret_of):
            reason = "the placeholder is unknown: it works only for the instance that it was made for"
            raise Blocked(502, "placeholder_unknown", reason)
        raise refused("the request carries a credential other than this address's placeholder")


def address(template: str, values: Mapping[str, str]) -> str:
    """A destination, in which a url field stands as it was entered. A path after it replaces its query."""
    if not template.endswith("}"):
        values = {name: re.split("[?#]", value)[0].rstrip("/") for name, value in values.items()}
    return fill(template, values)


def _mint(field: str, rules: list[SwapRule], real: Mapping[str, str]) -> str:
    prefixes = [prefix for rule in rules if rule.field == field for prefix in rule.keep_prefixes]
    return placeholders.mint(real[field], prefixes)


def _located(template: str, account: Account) -> Iterator[tuple[Url, tuple[str, ...]]]:
    """The template's URL and the host patterns that bind it; nothing if this account gives it none."""
    try:
        url = parse_url(address(template, account.values()))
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
