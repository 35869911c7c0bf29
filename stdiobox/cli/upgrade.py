"""Move a provider to another release of its server: the lock, the snapshots, the policy and the manifest.

  stdio-box upgrade providers/acme             to the latest release
  stdio-box upgrade providers/acme 2.1.1 --dry-run

It prints what changed in the tools and the packages. Descriptions are instructions to a model, so read them
as you would code. Every file changes or none does, and your own edits stay.
Exit status: 2 for a wrong option or provider, 3 when the server cannot be resolved, installed or started.
"""

import argparse
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import trio

from stdiobox.cli import authoring, discovery, rehearsal
from stdiobox.cli.policy_example import offer_of
from stdiobox.cli.snapshot_tools import EXIT_FAILED
from stdiobox.kinds import kind_of
from stdiobox.processes.install.resolver import resolve_lock
from stdiobox.provider import (
    changes,
    door_edits,
    door_limits,
    extras_snapshot,
    locks,
    naming,
    readme_command,
    snapshot,
    textfile,
    yaml_edits,
)
from stdiobox.provider.catalog import Catalog, build_catalog, load_catalog
from stdiobox.provider.command import Command, Installer, parse_command
from stdiobox.provider.descriptor import Provider, ToolCheck
from stdiobox.provider.loading import DESCRIPTOR_FILE, load_provider
from stdiobox.provider.readme_command import Package
from stdiobox.provider.snapshot import Definition
from stdiobox.refusals import Refusal
from stdiobox.settings import ConfigError, Settings
from stdiobox.wire.extras import Extras

_SUFFIXES = (".yaml", ".json", ".txt", ".in")
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="the provider's directory")
    parser.add_argument("version", nargs="?", metavar="VERSION", help="default: the latest")
    parser.add_argument("--dry-run", action="store_true", help="show the changes, and write nothing")
    parser.add_argument("--bin", help="the executable, if the release has renamed it")
    parser.add_argument("--env-file", metavar="FILE", help="a real account's fields, for manual discovery")
    parser.add_argument("--unquote", action="store_true", help="strip quotes and comments from its values")


def run(args: argparse.Namespace) -> int:
    settings = authoring.quiet_settings()
    authoring.tidy_up_when_terminated()
    if not (args.directory / DESCRIPTOR_FILE).is_file():
        raise ConfigError([f"{args.directory} is not a directory that holds a {DESCRIPTOR_FILE}"])
    old = load_provider(args.directory)
    kind = kind_of(old, settings)
    if kind.declared_tools() is not None:
        raise ConfigError(["a held CLI has no lock and no snapshot, so there is nothing to upgrade"])
    if (args.version or args.bin) and kind.package is None:
        raise ConfigError(["the box does not install this server, so leave out the version and --bin"])
    with tempfile.TemporaryDirectory(prefix="stdio-box-upgrade-") as scratch:
        (staging := Path(scratch, old.name)).mkdir()
        before = _files(old.directory)
        for name, content in before.items():
            (staging / name).write_bytes(content)
        try:
            review = _upgrade(args, settings, old, staging)
        except Refusal as refusal:
            discovery.report_failure(refusal)
            authoring.say("Nothing was changed.")
            return EXIT_FAILED
        changed = _changed(before, _files(staging))
    sys.stdout.buffer.write("".join(f"{line}\n" for line in review).encode(errors="backslashreplace"))
    if changed and not args.dry_run:
        if _files(old.directory) != before:
            raise ConfigError(
                [f"{args.directory} was edited meanwhile, so nothing was changed; run this again"]
            )
        _replace_all(old.directory, changed, before)
    verb = "Would write" if args.dry_run else "Wrote"
    print(f"{verb} {', '.join(sorted(changed))}." if changed else f"{args.directory} is up to date.")
    return 0


def _upgrade(args: argparse.Namespace, settings: Settings, old: Provider, staging: Path) -> list[str]:
    """Changes the copy in `staging`, and returns the review."""
    # Not `load_catalog`: whoever has changed the command by hand gets the rest done.
    recorded = snapshot.read(old.directory / snapshot.FILE)
    pinned = old.directory / extras_snapshot.FILE
    recorded_extras = extras_snapshot.read(pinned) if pinned.exists() else {}
    old_extras = extras_snapshot.extras_of(recorded_extras)
    old_catalog, namespace = build_catalog(old, recorded["tools"], old_extras), door_edits.namespace(old)
    real = discovery.read_env_file(args.env_file, old, args.unquote) if args.env_file else None
    account = discovery.account_for(old, real)

    heading = list(_move_server(args, settings, old, staging))
    new = load_provider(staging)

    async def read_lists() -> tuple[list[Definition], Extras]:
        async with stage.child(account) as child:
            return await rehearsal.read_lists(child, new, account, real)

    with rehearsal.rehearsing(settings, new) as stage:
        tools, extras = trio.run(read_lists)
    _require_checks(new, tools)
    new = _hide_unusable(new, tools, old_catalog)
    live = snapshot.document(new, tools)
    differences = changes.describe(recorded | {"server": live["server"]}, live)
    differences += extras_snapshot.describe(old_extras, extras)
    if differences or any(doc.get("server") != live["server"] for doc in (recorded, recorded_extras)):
        rehearsal.write_snapshots(new, tools, extras)

    offer = offer_of(new, namespace)
    authoring.write(staging, door_edits.updated(replace(offer, catalog=old_catalog), offer))
    authoring.warn_of_findings(offer)
    packages = changes.packages(locks.packages(old), locks.packages(new))
    return [*heading, *differences, *packages, *_tally(old_catalog, load_catalog(new))]


def _move_server(args: argparse.Namespace, settings: Settings, old: Provider, staging: Path) -> Iterator[str]:
    kind = kind_of(old, settings)
    if changed := kind.new_digest():
        digest, line = changed
        _set_server(staging, "sha256", digest)
        yield line
    if (server := kind.package) is None:
        return
    was = parse_command(server.command)
    package = _package(was, args.version)
    authoring.say(f"Resolving the lock of {package.requirement}")
    command, executables = resolve_lock(package, staging, settings)
    if command.version != was.version:
        separator = "==" if was.kind is Installer.UVX else "@"
        _set_server(
            staging,
            "command",
            server.command.replace(separator + was.version, separator + command.version, 1),
        )
        yield f"{was.release} -> {command.release}"
    if args.bin:
        _set_server(staging, "bin", args.bin)
    elif executables and server.bin not in executables:
        authoring.warn(
            f"{command.release} has no {server.bin} of its own, but {', '.join(executables)}; see --bin"
        )


def _package(command: Command, version: str | None) -> Package:
    wish = re.sub(r"^(v|==|@)(?=[0-9])", "", version or "latest")
    try:
        found = readme_command.read([command.kind, f"{command.package}@{wish}"]).server
    except ConfigError:
        raise ConfigError([f"{version!a} is not a version; give one such as 1.2.3, or none"]) from None
    assert isinstance(found, Package)
    return found


def _set_server(directory: Path, key: str, value: str) -> None:
    text = textfile.decode((directory / DESCRIPTOR_FILE).read_bytes())
    authoring.write(directory, {DESCRIPTOR_FILE: yaml_edits.set_text(text, ("server", key), value)})


def _require_checks(provider: Provider, tools: list[Definition]) -> None:
    checks = (check for variant in provider.variants for check in variant.checks)
    named = {check.name for check in checks if isinstance(check, ToolCheck)}
    if gone := sorted(named - snapshot.by_name(tools).keys()):
        raise Refusal(
            "check_failed",
            f"This release has no tool {gone[0]}, with which accounts are checked.",
            f"Name another in {DESCRIPTOR_FILE} first: {', '.join(snapshot.by_name(tools))}.",
        )


def _hide_unusable(provider: Provider, tools: list[Definition], old: Catalog) -> Provider:
    """Only of the tools that are new or changed: what was published as it is now was a person's choice."""
    fresh = [tool for tool in tools if tool not in old.listed]
    if hidden := rehearsal.unusable_tools(provider.naming, fresh):
        text = textfile.decode((provider.directory / DESCRIPTOR_FILE).read_bytes())
        authoring.write(
            provider.directory, {DESCRIPTOR_FILE: yaml_edits.add_to_list(text, "tools", "hide", hidden)}
        )
        provider = load_provider(provider.directory)
    if clashes := naming.publish(provider.naming, snapshot.by_name(tools))[1]:
        raise ConfigError([f"tools: {clash.message}; nothing was changed" for clash in clashes])
    return provider


def _tally(old: Catalog, new: Catalog) -> Iterator[str]:
    before, after = ({*each.tools, *door_limits.grantable(each)} for each in (old, new))
    added, gone = sorted(after - before), sorted(before - after)
    if added:
        yield f"Newly published: {', '.join(added)}. The example policy grants them; check its roles."
    if gone:
        yield f"No longer published: {', '.join(gone)}. The door will not start while its policy names them."


def _files(directory: Path) -> dict[str, bytes]:
    paths = (path for path in directory.iterdir() if path.suffix in _SUFFIXES and path.is_file())
    return {path.name: path.read_bytes() for path in paths}


def _changed(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> dict[str, bytes]:
    """Files are edited with plain line ends, and get back those that they had."""
    changed = {}
    for name, content in after.items():
        old = before.get(name, b"")
        if textfile.decode(content) != textfile.decode(old):
            changed[name] = re.sub(rb"\r?\n", b"\r\n", content) if b"\r\n" in old else content
    return changed


def _replace_all(directory: Path, changed: Mapping[str, bytes], before: Mapping[str, bytes]) -> None:
    """All that can fail for lack of room or rights comes before the first file is replaced."""
    with ExitStack() as drafts, ExitStack() as undo:

        def drafted(path: Path, content: bytes) -> str:
            descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
            drafts.callback(Path(name).unlink, missing_ok=True)
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            model = path if path.exists() else directory / DESCRIPTOR_FILE
            shutil.copymode(model, name)
            if os.geteuid() == 0:
                os.chown(name, model.stat().st_uid, model.stat().st_gid)
            return name

        paths = {name: (directory / name).resolve() for name in changed}
        new = {name: drafted(path, changed[name]) for name, path in paths.items()}
        old = {name: drafted(path, before[name]) for name, path in paths.items() if name in before}
        drafts.callback(
            signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        )
        for name, path in paths.items():
            os.replace(new[name], path)
            if name in old:
                undo.callback(os.replace, old[name], path)
            else:
                undo.callback(path.unlink)
        undo.pop_all()
