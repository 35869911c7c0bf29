"""Wrap an MCP stdio server: write its directory, resolve the lock, take the snapshot and validate.

  stdio-box new-provider acme "uvx acme-mcp==1.2.3" --secret ACME_TOKEN --check-url https://api.acme.example/me
  stdio-box new-provider acme --template remote

The first form installs the server and starts it once, as you. The directory appears whole or not at all.
Exit status: 2 for a wrong option, 3 when the server cannot be resolved, installed or started.
"""

import argparse
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from stdiobox import logs
from stdiobox import settings as table
from stdiobox.cli import discovery
from stdiobox.cli import new_provider_options as options
from stdiobox.cli.policy_example import offer_of
from stdiobox.cli.snapshot_tools import EXIT_FAILED
from stdiobox.provider import door_files, drafting, naming, review, schemas, snapshot
from stdiobox.provider.command import Command, parse_command
from stdiobox.provider.descriptor import Provider
from stdiobox.provider.drafting import Draft
from stdiobox.provider.loading import DESCRIPTOR_FILE, load_provider
from stdiobox.refusals import Refusal
from stdiobox.settings import ConfigError
from stdiobox.system.install_env import install_env
from stdiobox.system.resolver import resolve_lock

add_arguments = options.add_arguments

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
            _write(directory, drafting.template_files(args.template, args.name, options.title(args)))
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
    draft = options.draft(args)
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
