"""The options of `wrap` that become box.yaml, and what that file then hides and opens."""

import argparse
import json
import re
from collections.abc import Iterator
from typing import Any

from stdiobox.cli import draft_options
from stdiobox.cli.draft_options import pair, several
from stdiobox.provider import filling
from stdiobox.provider.descriptor import Provider, references
from stdiobox.settings import ConfigError

# The names under which every AWS library looks for its keys.
AWS_ACCESS_KEY, AWS_SECRET_KEY, AWS_SESSION_TOKEN = (
    f"AWS_{name}" for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
)
AWS_PROFILE = "AWS_PROFILE"
_FORMS = (
    "bearer, basic:USER_FIELD, header:NAME[:SCHEME], query:NAME, json:KEY, form:KEY or sigv4:SERVICE:REGION"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shield = parser.add_argument_group(
        "the shield",
        f"The first secret goes to the check's origin, or else to each --host.\n--auth is {_FORMS}.",
    )
    several(shield, "--host", "HOST", "a host, pattern, origin or {URL_FIELD} that the server may reach")
    shield.add_argument(
        "--swap",
        action="append",
        nargs=3,
        default=[],
        metavar=("FIELD", "FORM", "HOST"),
        help="one more place for a secret; FORM is as for --auth",
    )
    several(shield, "--keep-prefix", "TEXT", "a start of the first secret that its placeholder must keep")
    several(shield, "--token-shape", "FIELD=SHAPE", "its placeholder's form, such as '<hex:32>'", type=pair)
    several(
        shield, "--file", "PATH=TEMPLATE", "a file in the server's home; both may hold {FIELD}", type=pair
    )
    several(shield, "--multiline", "FIELD", "a field of several lines, such as a PEM key")
    several(shield, "--check-require", "KEY=VALUE", "what the check URL's reply must say", type=pair)
    shield.add_argument("--elicitation", action="store_true", help="let the server ask callers questions")
    shield.add_argument(
        "--no-shield", action="store_true", help="let it hold real secrets, and reach any host"
    )


def signs(form: str) -> bool:
    return form.startswith("sigv4")


def signing_secrets(args: argparse.Namespace) -> list[str]:
    first = [AWS_SECRET_KEY] if signs(args.auth or "") else []
    return [*first, *(name for name, form, _ in args.swap if signs(form))]


def is_header(form: str) -> bool:
    return form.partition(":")[0] in ("bearer", "basic", "header")


def box(args: argparse.Namespace, *, remote: bool) -> dict[str, Any]:
    """A remote provider's egress follows from its URL."""
    templates = {name: value for name, value in args.env if references(value)}
    shielding = args.host or args.swap or args.keep_prefix or args.file or templates
    if remote and (shielding or args.token_shape or args.no_shield):
        raise ConfigError(["a remote server's secret goes to its URL alone; leave out the shield's options"])
    if args.no_shield and shielding:
        raise ConfigError(["--host, --swap, --keep-prefix, --file and {FIELD} in --env need the shield"])
    if args.no_shield and args.token_shape:
        raise ConfigError(["--token-shape needs the shield; without it, --placeholder gives a made-up value"])
    if args.check_require and not args.check_url:
        raise ConfigError(["--check-require belongs to --check-url"])
    required = {key: _scalar(value) for key, value in args.check_require}
    parts = {
        "elicitation": args.elicitation,
        "fields": {name: {"multiline": True} for name in args.multiline},
        "checks": [{"require": required}] if required else [],
        "egress": {}
        if remote or args.no_shield
        else _egress(args) | {"env": templates, "files": _aws_profile(args) | dict(args.file)},
    }
    return {key: value for key, value in parts.items() if value}


def summary(provider: Provider) -> Iterator[str]:
    secrets = [field.name for field in provider.fields if field.secret]
    if (egress := provider.egress) is None:
        yield "Unshielded: no secret is hidden from the server, and every host is open."
        return
    for name in secrets:
        if name in egress.hidden:
            yield f"Hidden from the server: {name}, which goes only to {', '.join(egress.destinations(name))}"
        else:
            yield f"NOT hidden from the server: {name}. It needs a rule in box.yaml, as --swap writes."
    if not secrets:
        yield "There is no secret to hide."
    pinned = (place for name in secrets for place in egress.destinations(name))
    if hosts := dict.fromkeys([*pinned, *egress.hosts]):
        yield f"Open hosts: {', '.join(hosts)}"
    else:
        yield "No host is open: the server can reach nothing. --host opens one, or egress.hosts in box.yaml."


def _aws_profile(args: argparse.Namespace) -> dict[str, str]:
    """A library that is asked for a profile, even the default one, does not read the variables."""
    if not (secrets := signing_secrets(args)):
        return {}
    keys = {AWS_ACCESS_KEY: AWS_ACCESS_KEY, AWS_SECRET_KEY: secrets[0]}
    keys |= {AWS_SESSION_TOKEN: AWS_SESSION_TOKEN} if AWS_SESSION_TOKEN in args.secret else {}
    lines = "".join(f"{key.lower()} = {{{name}}}\n" for key, name in keys.items())
    path = ".aws/credentials"
    if any(given.removeprefix("~/") == path for given, _ in args.file):
        return {}
    return {path: f"[{dict(args.env).get(AWS_PROFILE, 'default')}]\n{lines}"}


def _egress(args: argparse.Namespace) -> dict[str, Any]:
    egress: dict[str, Any] = {"swap": [], "sign": [], "shapes": dict(args.token_shape)}
    exact = [host for host in args.host if not re.search(r"[*?]", host)]
    origin = re.match(r"(?i)https?://[^/?#]+|\{\w+\}", args.check_url or "")
    targets = [origin[0]] if origin else exact if args.secret else []
    if signs(args.auth) and not targets:
        raise ConfigError(["a signature needs an exact --host: strangers own names under a cloud's domain"])
    if args.secret:
        _add_rules(egress, args, args.secret[0], args.auth, targets)
    for name, form, host in args.swap:
        _add_rules(egress, args, name, form, [host])
    opened = [*([] if args.secret else targets), *(host for host in args.host if host not in targets)]
    return egress | {"hosts": [filling.as_url(host) if ":" in host else host for host in opened]}


def _add_rules(egress: dict[str, Any], args: argparse.Namespace, name: str, form: str, to: list[str]) -> None:
    match form.split(":"):
        case ["sigv4", service, region]:
            token = {"session_token": AWS_SESSION_TOKEN} if AWS_SESSION_TOKEN in args.secret else {}
            keys = {"access_key": AWS_ACCESS_KEY, "secret_key": name, **token}
            egress["sign"].append(keys | {"service": service, "region": region, "hosts": to})
            return
        case ["query" | "json" | "form" as kind, key]:
            place: dict[str, Any] = {kind: key}
        case ["bearer"] | ["basic", _] | ["header", _] | ["header", _, _]:
            header = draft_options.auth(form, name).get("header")
            place = {"header": header["name"]} if header else {}
        case _:
            raise ConfigError([f"--auth, and the FORM of --swap, must be {_FORMS}"])
    place |= {"keep_prefixes": args.keep_prefix} if args.keep_prefix and name == args.secret[0] else {}
    egress["swap"] += [{"field": name, "to": filling.as_url(host), **place} for host in to]


def _scalar(text: str) -> object:
    return json.loads(text) if re.fullmatch(r"true|false|0|-?[1-9][0-9]{0,14}", text) else text
