"""Wrap an MCP stdio server: write its directory, resolve the lock, take the snapshot and validate.

  stdio-box new-provider acme "uvx acme-mcp==1.2.3" --secret ACME_TOKEN --check-url https://api.acme.example/me
  stdio-box new-provider acme --template remote

The first form installs the server and starts it once, as you. The directory appears whole or not at all.
Exit status: 2 for a wrong option, 3 when the server cannot be resolved, installed or started.
"""

import argparse
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from stdiobox import logs
from stdiobox import settings as table
from stdiobox.cli import discovery
from stdiobox.cli.policy_example import offer_of
from stdiobox.cli.snapshot_tools import EXIT_FAILED
from stdiobox.processes.install.environment import install_env
from stdiobox.processes.install.resolver import resolve_lock
from stdiobox.provider import door_files, drafting, naming, review, schemas, snapshot
from stdiobox.provider.command import Command, parse_command
from stdiobox.provider.descriptor import REFERENCE, Field, FieldType, Naming, Provider, references
from stdiobox.provider.drafting import Draft
from stdiobox.provider.loading import DESCRIPTOR_FILE, load_provider
from stdiobox.refusals import Refusal
from stdiobox.settings import ConfigError

_START_HINT = (
    "Nothing was written. If the server refuses made-up values, give better ones with --placeholder "
    "or real ones with --env-file; --env sets other variables."
)


def run(args: argparse.Namespace) -> int:
    if bool(args.command) == bool(args.template):
        raise ConfigError(['give either a command, such as "uvx acme-mcp==1.2.3", or --template'])
    target = _target(args)
    if args.template:
        with _appearing(target) as directory:
            _write(directory, drafting.template_files(args.template, args.name, title(args)))
        print(f"Wrote {target}. Edit its {DESCRIPTOR_FILE}; the comments at the top say what comes next.")
        return 0
    try:
        command = parse_command(args.command)
    except Refusal as refusal:
        raise ConfigError([f"{refusal.code}: {refusal.message} {refusal.hint}"]) from None
    try:
        with _appearing(target) as directory:
            published = _wrap(args, command, directory)
    except Refusal as refusal:
        discovery.report_failure(refusal)
        if refusal.code == "instance_unavailable":
            print(_START_HINT, file=sys.stderr)
        return EXIT_FAILED
    print(f"Wrote {target}, with {len(published)} tools: {', '.join(published)}")
    print(
        f"Read their descriptions in {snapshot.FILE}, then try it: stdio-box dev {shlex.quote(str(target))}"
    )
    return 0


def _target(args: argparse.Namespace) -> Path:
    rule = schemas.load("provider-v1")["definitions"]["name"]
    if not re.fullmatch(rule["pattern"], args.name):
        raise ConfigError([f"the name must be {rule['description']}"])
    target = Path(args.dir or ("providers" if os.path.isdir("providers") else os.curdir), args.name)
    if os.path.lexists(target):
        raise ConfigError([f"{target} exists; choose another name or --dir"])
    return target


@contextmanager
def _appearing(target: Path) -> Iterator[Path]:
    """A directory to fill, which becomes `target` if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".new-provider-", dir=target.parent) as staging:
        directory = Path(staging, target.name).absolute()
        directory.mkdir()
        yield directory
        directory.rename(target)


def _wrap(args: argparse.Namespace, command: Command, directory: Path) -> list[str]:
    settings = table.load(os.environ)
    logs.setup(settings.log_level if os.environ.get("BOX_LOG_LEVEL") else "ERROR")
    draft = _draft(args)
    # With empty lock files, a slip in the options shows before anything is downloaded.
    provider = _load_without_lock(draft, command, directory)
    real = discovery.read_env_file(args.env_file, provider, args.unquote) if args.env_file else None

    print(f"Resolving the lock of {command.release}", file=sys.stderr)
    env = install_env(settings, os.environ, own_uid=False)
    executables = resolve_lock(command, directory, env, settings.install_timeout_seconds)
    draft = replace(draft, bin=args.bin or _executable(command, executables))

    print(f"Installing and starting {draft.bin}", file=sys.stderr)
    tools = discovery.list_tools(settings, _load(draft, directory), real)
    provider = _load(_fitted(draft, [tool["name"] for tool in tools]), directory)
    _write(directory, {snapshot.FILE: snapshot.render(snapshot.document(provider, tools))})

    offer = offer_of(provider, door_files.default_namespace(provider.name))
    files = {
        door_files.POLICY_FILE: door_files.policy(offer),
        door_files.MANIFEST_FILE: door_files.manifest(offer),
    }
    _write(directory, files)
    for finding in review.findings(provider):
        print(f"warning: {finding}", file=sys.stderr)
    if len(offer.tools) > door_files.MAX_MANIFEST_TOOLS:
        limit = door_files.MAX_MANIFEST_TOOLS
        print(f"warning: keystonectl takes {limit} tools, not {len(offer.tools)}; hide some", file=sys.stderr)
    return list(offer.catalog.tools)


def _write(directory: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        # An argument that was not UTF-8 is then refused by the reader, with its line.
        (directory / name).write_bytes(text.encode(errors="surrogateescape"))


def _load(draft: Draft, directory: Path) -> Provider:
    _write(directory, {DESCRIPTOR_FILE: drafting.descriptor(draft)})
    return load_provider(directory, named_after_directory=True)


def _load_without_lock(draft: Draft, command: Command, directory: Path) -> Provider:
    empty = dict.fromkeys([command.kind.lock, "package.json"], "")
    _write(directory, empty)
    provider = _load(draft, directory)
    for name in empty:
        (directory / name).unlink()
    return provider


def _executable(command: Command, executables: list[str]) -> str:
    """The one that uvx or npx would run."""
    if len(executables) == 1:
        return executables[0]
    for name in executables:
        if naming.snake(name) == naming.snake(command.package.rpartition("/")[2]):
            return name
    has = f"the executables {', '.join(executables)}" if executables else "no executable of its own"
    raise ConfigError([f"{command.release} has {has}; name the server's with --bin"])


def _fitted(draft: Draft, names: list[str]) -> Draft:
    """Normalise names only where the server's own cannot be published, and check with the server's own."""
    if naming.publish(draft.naming, names)[1]:
        draft = replace(draft, naming=replace(draft.naming, snake=True))
    check = draft.check.get("tool")
    if check is None or check["name"] in names:
        return draft
    own = {naming.renamed(draft.naming, name): name for name in names}
    if check["name"] not in own:
        raise ConfigError([f"--check-tool {check['name']} is not one of the server's: {', '.join(names)}"])
    return replace(draft, check={"tool": {**check, "name": own[check["name"]]}})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def several(group: Any, flag: str, metavar: str, text: str, **more: Any) -> None:
        group.add_argument(flag, action="extend", nargs="+", default=[], metavar=metavar, help=text, **more)

    parser.add_argument("name", help="of the provider and its directory")
    parser.add_argument("command", nargs="?", help='"uvx NAME==VERSION ..." or "npx -y NAME@VERSION ..."')
    parser.add_argument("--template", choices=drafting.TEMPLATE_KINDS, help="only write a commented template")
    parser.add_argument("--dir", metavar="PARENT", help="default: ./providers if it exists, else .")
    parser.add_argument("--title", help="what people see; default: the name")

    server = parser.add_argument_group("the server")
    several(server, "--secret", "FIELD", "a variable that holds a secret")
    several(server, "--field", "FIELD", "a variable that differs between accounts and is not secret")
    several(server, "--url-field", "FIELD", "the same, for an address")
    several(server, "--env", "NAME=VALUE", "a variable that is the same for every account", type=_pair)
    server.add_argument("--bin", help="the executable, if the package has several")

    check = parser.add_argument_group("the check of an account")
    kind = check.add_mutually_exclusive_group()
    kind.add_argument("--check-url", metavar="URL", help="must answer GET with 200; may hold {FIELD}")
    kind.add_argument("--check-tool", metavar="NAME", help="must not answer with an error")
    check.add_argument(
        "--auth",
        default="bearer",
        metavar="FORM",
        help="how the URL gets the first secret: bearer (default), basic:USER_FIELD or header:NAME[:SCHEME]",
    )
    check.add_argument("--identity", metavar="KEY", help="the key of the URL's reply that names the account")
    check.add_argument("--check-arguments", type=_object, metavar="JSON", help="the tool's arguments")

    tools = parser.add_argument_group("the tool list")
    several(tools, "--placeholder", "FIELD=VALUE", "a made-up value that the server accepts", type=_pair)
    tools.add_argument("--env-file", metavar="FILE", help="real values, if it accepts no made-up ones")
    tools.add_argument("--unquote", action="store_true", help="strip quotes and comments from those values")
    tools.add_argument("--strip-prefix", default="", metavar="TEXT", help="drop this from the tools' names")
    several(tools, "--rename", "TOOL=NAME", "publish a tool under another name", type=_pair)
    several(tools, "--hide", "TOOL", "do not publish this tool")


def title(args: argparse.Namespace) -> str:
    return str(args.title or args.name.replace("-", " ").replace("_", " ").title())


def _draft(args: argparse.Namespace) -> drafting.Draft:
    """The executable is a guess until the lock is resolved, unless --bin names it."""
    check = _check(args)
    fields = _fields(args)
    placeholders = {field.name: drafting.placeholder(field) for field in fields} | dict(args.placeholder)
    return drafting.Draft(
        name=args.name,
        title=title(args),
        command=args.command,
        bin=args.bin or args.name,
        static_env=dict(args.env),
        fields=fields,
        check=check,
        naming=Naming(args.strip_prefix, rename=dict(args.rename), hide=tuple(args.hide)),
        placeholders=None if args.env_file else placeholders,
    )


def _fields(args: argparse.Namespace) -> tuple[Field, ...]:
    """Those that are named, and those that the check implies."""
    url = args.check_url or ""
    start = REFERENCE.match(url)
    urls = [*args.url_field, *([start[1]] if start else [])]
    user = [args.auth.removeprefix("basic:")] if url and args.auth.startswith("basic:") else []
    return tuple(
        Field(
            name,
            FieldType.URL if name in urls else FieldType.STRING,
            secret=name in args.secret,
            hint=name.replace("_", " ").capitalize(),
        )
        for name in dict.fromkeys([*urls, *user, *args.field, *references(url), *args.secret])
    )


def _check(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    if args.check_tool:
        return {"tool": {"name": args.check_tool, "arguments": args.check_arguments or {}}}
    if not args.check_url:
        raise ConfigError(["--check-url or --check-tool is required: it is how a wrong secret is noticed"])
    auth = {"auth": _auth(args.auth, args.secret[0])} if args.secret else {}
    identity = {"identity": args.identity} if args.identity else {}
    return {"http": {"method": "GET", "url": args.check_url, **auth, "expect_status": [200], **identity}}


def _auth(form: str, secret: str) -> dict[str, Any]:
    match form.split(":"):
        case ["bearer"]:
            return {"bearer": secret}
        case ["basic", user]:
            return {"basic": [user, secret]}
        case ["header", name]:
            return {"header": {"name": name, "field": secret}}
        case ["header", name, scheme]:
            return {"header": {"name": name, "scheme": scheme, "field": secret}}
    raise ConfigError(["--auth must be bearer, basic:USER_FIELD, header:NAME or header:NAME:SCHEME"])


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError("must have the form NAME=VALUE")
    return name, value


def _object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object, such as '{\"limit\": 1}'")
    return value
