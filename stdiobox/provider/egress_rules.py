"""The rules of box.yaml that a schema cannot state: most of them compare it with provider.yaml."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from stdiobox.provider.descriptor import REFERENCE
from stdiobox.provider.problems import Node, Problem
from stdiobox.provider.rules import STEERS_RUNTIME, Scope, field_names, http_host

_HOST_PATTERN = re.compile(r"[A-Za-z0-9*?._-]{1,253}")
# The proxy writes these itself, or they frame the message.
_UNSWAPPABLE_HEADERS = frozenset(
    ["host", "connection", "content-length", "transfer-encoding", "upgrade", "proxy-authorization"]
)


def problems(box: Node, descriptor: Node) -> Iterator[Problem]:
    egress = box["egress"]
    if egress and descriptor["server"]["remote"]:
        yield egress.problem("a remote provider's egress follows from server.remote; remove it")
        return
    scope = Scope.of(descriptor)
    for host in egress["hosts"].each():
        yield from _host(host, scope)
    for rule in egress["swap"].each():
        yield from _swap_rule(rule, scope, descriptor["variants"].each())
    for name, value in egress["env"].pairs():
        yield from scope.template(value)
        if name in scope.declared:
            yield value.problem(f"{name} is a field, so its value comes from the profile")
        elif STEERS_RUNTIME.fullmatch(name):
            yield value.problem(f"{name} steers the child's runtime, so it cannot be set here")


def _host(host: Node, scope: Scope) -> Iterator[Problem]:
    if REFERENCE.fullmatch(host.text):
        yield from scope.destination(host)
    elif host.text and not _HOST_PATTERN.fullmatch(host.text) and not _is_origin(host.text):
        forms = 'a host pattern (*.example.com), an origin (https://example.com:8443) or "{URL_FIELD}"'
        yield host.problem(f"must be {forms}")


def _is_origin(text: str) -> bool:
    return bool(http_host(text)) and urlsplit(text).path in ("", "/") and not re.search(r"[{}?#\s]", text)


def _swap_rule(rule: Node, scope: Scope, variants: list[Node]) -> Iterator[Problem]:
    field, to = rule["field"], rule["to"]
    yield from scope.use(field, field.text, secret=True)
    yield from scope.destination(to)
    for variant in variants:
        if field.text in field_names(variant):
            yield from scope.within(variant).template(to)
    if "?" in to.text:
        yield to.problem("is an origin and a path prefix, so it cannot have a query")
    if rule["header"].text.lower() in _UNSWAPPABLE_HEADERS:
        yield rule["header"].problem(f"{rule['header'].text} cannot carry a secret")
