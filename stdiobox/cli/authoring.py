"""The steps that `new-provider`, `wrap` and `upgrade` share while they fill a provider's directory."""

import argparse
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from stdiobox import logs
from stdiobox import settings as table
from stdiobox.cli import discovery
from stdiobox.cli.draft_options import title
from stdiobox.cli.policy_example import offer_of
from stdiobox.cli.snapshot_tools import EXIT_FAILED
from stdiobox.provider import changes, door_files, drafting, naming, review, schemas
from stdiobox.provider.command import Command, Installer
from stdiobox.provider.descriptor import Provider
from stdiobox.provider.drafting import Draft
from stdiobox.provider.loading import DESCRIPTOR_FILE, load_provider
from stdiobox.refusals import Refusal
from stdiobox.settings import ConfigError, Settings

_START_HINT = (
    "Nothing was written. If the server refuses made-up values, give better ones with --placeholder "
    "or real ones with --env-file; --env sets other variables."
)


def quiet_settings() -> Settings:
    settings = table.load(os.environ)
    logs.setup(settings.log_level if os.environ.get("BOX_LOG_LEVEL") else "CRITICAL")
    return settings


def tidy_up_when_terminated() -> None:
    """As on Ctrl-C, which Trio delivers at a safe moment."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def say(text: str) -> None:
    """Names and errors come from a stranger's package, and must not steer the terminal."""
    print(changes.visible(text), file=sys.stderr)


def warn(text: str) -> None:
    say(f"warning: {text}")


def failed(refusal: Refusal) -> int:
    discovery.report_failure(refusal)
    if refusal.code == "instance_unavailable":
        say(_START_HINT)
    return EXIT_FAILED


def write_template(args: argparse.Namespace) -> int:
    with appearing(place := target(args)) as directory:
        write(directory, drafting.template_files(args.template, args.name, title(args)))
    print(f"Wrote {place}. Edit its {DESCRIPTOR_FILE}; the comments at the top say what comes next.")
    return 0


def target(args: argparse.Namespace) -> Path:
    rule = schemas.load("provider-v1")["definitions"]["name"]
    if not re.fullmatch(rule["pattern"], args.name):
        raise ConfigError([f"the name must be {rule['description']}"])
    place = Path(args.dir or ("providers" if os.path.isdir("providers") else os.curdir), args.name)
    if os.path.lexists(place):
        raise ConfigError([f"{place} exists; choose another name or --dir"])
    return place


@contextmanager
def appearing(target: Path) -> Iterator[Path]:
    """A directory to fill, which becomes `target` if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".new-provider-", dir=target.parent) as staging:
        directory = Path(staging, target.name).absolute()
        directory.mkdir()
        yield directory
        directory.rename(target)


def write_door_files(provider: Provider) -> list[str]:
    """Warns of what looks wrong, and returns the published names."""
    offer = offer_of(provider, door_files.default_namespace(provider.name))
    files = {
        door_files.POLICY_FILE: door_files.policy(offer),
        door_files.MANIFEST_FILE: door_files.manifest(offer),
    }
    write(provider.directory, files)
    warn_of_findings(offer)
    return list(offer.catalog.tools)


def warn_of_findings(offer: door_files.Offer) -> None:
    for finding in review.findings(offer.provider):
        warn(finding)
    if len(offer.tools) > door_files.MAX_MANIFEST_TOOLS:
        warn(f"keystonectl takes {door_files.MAX_MANIFEST_TOOLS} tools, not {len(offer.tools)}; hide some")


def write(directory: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        # An argument that was not UTF-8 is then refused by the reader, with its line.
        (directory / name).write_bytes(text.encode(errors="surrogateescape"))


def load(draft: Draft, directory: Path) -> Provider:
    write(directory, drafting.files(draft))
    return load_provider(directory, named_after_directory=True)


def load_without_lock(draft: Draft, directory: Path) -> Provider:
    """With empty lock files, a slip in the options shows before anything is downloaded."""
    empty = dict.fromkeys([*(kind.lock for kind in Installer), "package.json"], "")
    write(directory, empty)
    provider = load(draft, directory)
    for name in empty:
        (directory / name).unlink()
    return provider


def executable(command: Command, executables: list[str]) -> str:
    """The one that uvx or npx would run."""
    if len(executables) == 1:
        return executables[0]
    for name in executables:
        if naming.snake(name) == naming.snake(command.package.rpartition("/")[2]):
            return name
    has = f"the executables {', '.join(executables)}" if executables else "no executable of its own"
    raise ConfigError([f"{command.release} has {has}; name the server's with --bin"])


def fitted(draft: Draft, names: list[str]) -> Draft:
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
