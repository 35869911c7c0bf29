"""The rules of box.yaml's `oauth` entries that a schema cannot state."""

from collections.abc import Iterator

from stdiobox.provider.oauth import ADDRESS_KEYS
from stdiobox.provider.problems import Node, Problem, suggestion
from stdiobox.provider.rules import Scope, field_names

# What makes the flow safe is not a descriptor's to replace.
_OWN_PARAMETERS = frozenset(
    [
        "response_type",
        "response_mode",
        "client_id",
        "client_secret",
        "redirect_uri",
        "state",
        "scope",
        "code_challenge",
        "code_challenge_method",
    ]
)


def problems(box: Node, descriptor: Node) -> Iterator[Problem]:
    if box["oauth"] and descriptor["server"]["cli"]:
        yield box["oauth"].problem("a held CLI logs in by itself; remove it")
        return
    variants = {each["name"].text: each for each in descriptor["variants"].each()}
    seen = set()
    for entry in box["oauth"].each():
        name = entry["variant"].text
        if name in seen:
            yield entry["variant"].problem(f"variant {name} has an entry already")
        elif name in variants:
            seen.add(name)
            yield from _fields(entry, Scope.of(descriptor), variants[name])
        elif name:
            yield entry["variant"].problem(f"there is no variant {name!a}{suggestion(name, variants)}")
        yield from _addresses(entry, is_remote=bool(descriptor["server"]["remote"]))
        for key, value in entry["authorize_params"].pairs():
            if key in _OWN_PARAMETERS:
                yield value.problem(f"the box sets {key} itself")


def _fields(entry: Node, declared: Scope, variant: Node) -> Iterator[Problem]:
    scope, field = declared.within(variant), entry["field"]
    faults = list(scope.use(field, field.text, secret=True))
    yield from faults
    secret = [name for name, each in scope.declared.items() if each["secret"].value is True]
    others = [name for name in field_names(variant) if name in secret and name != field.text]
    if others and field.text and not faults:
        yield field.problem(f"a sign-in fills one secret field, but the variant also has {', '.join(others)}")
    for key in ADDRESS_KEYS:
        yield from scope.destination(entry[key])
    if "?" in entry["issuer"].text:
        yield entry["issuer"].problem("an issuer has no query")


def _addresses(entry: Node, *, is_remote: bool) -> Iterator[Problem]:
    endpoints = [key for key in ("authorize_url", "token_url") if entry[key]]
    if entry["issuer"] and endpoints:
        yield entry[endpoints[0]].problem("give issuer, or authorize_url and token_url, but not both")
    elif len(endpoints) == 1:
        yield entry[endpoints[0]].problem("authorize_url and token_url go together")
    elif not (entry["issuer"] or endpoints or is_remote):
        yield entry.problem("needs issuer, or authorize_url and token_url")
    if is_remote and not entry["issuer"] and not endpoints and entry["pkce"].value is False:
        yield entry["pkce"].problem("MCP requires PKCE of a remote server that names its own issuer")
