"""Starts a provider's server once, with no store, to read its lists."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import trio

from stdiobox.accounts.envfile import MAX_ENV_FILE_BYTES, parse_env
from stdiobox.daemon.core import open_starter
from stdiobox.kinds import kind_of
from stdiobox.provider import extras_snapshot
from stdiobox.provider.account import Account
from stdiobox.provider.descriptor import DiscoveryMode, Provider
from stdiobox.provider.snapshot import Definition
from stdiobox.refusals import Refusal, ungrouped
from stdiobox.secret import Secret
from stdiobox.settings import ConfigError, Settings
from stdiobox.wire import lossless_json
from stdiobox.wire.extras import NO_EXTRAS, Extras


def read_env_file(path: str, provider: Provider, unquote: bool = False) -> dict[str, str]:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_ENV_FILE_BYTES + 1)
        found = parse_env(data, [field.name for field in provider.fields], unquote=unquote)
    except OSError as error:
        raise ConfigError([f"--env-file {path} cannot be read: {error.strerror}"]) from None
    except Refusal as refusal:
        raise ConfigError([f"--env-file {path}: {refusal.message} {refusal.hint}"]) from None
    for warning in (*found.warnings, *(f"{name} is not a field, and is ignored." for name in found.unknown)):
        print(f"warning: {path}: {warning}", file=sys.stderr)
    return found.values


def list_tools(settings: Settings, provider: Provider, real: Mapping[str, str] | None) -> list[Definition]:
    return list_all(settings, provider, real, with_extras=False)[0]


def list_all(
    settings: Settings, provider: Provider, real: Mapping[str, str] | None, *, with_extras: bool = True
) -> tuple[list[Definition], Extras]:
    """Under `real` values if there are any, else the descriptor's placeholders. Raises Refusal."""
    if (declared := kind_of(provider, settings).declared_tools()) is not None:
        return declared, NO_EXTRAS
    account, provider = account_for(provider, real), provider.for_discovery()
    with _cache(settings) as cache, ungrouped():
        # The snapshot will name the descriptor's command, so BOX_COMMAND must have no say.
        settings = replace(settings, cache_dir=cache, command="")
        tools, extras = trio.run(_ask, settings, provider, account, with_extras)
    return (tools, extras) if real is None else masked(provider, account, tools, extras)


def masked(
    provider: Provider, account: Account, tools: list[Definition], extras: Extras
) -> tuple[list[Definition], Extras]:
    """The lists are going to be committed."""
    both = lossless_json.dumps([tools, extras_snapshot.document(provider, extras)])
    tools, doc = lossless_json.loads(account.keyring.mask().json(both))
    return tools, extras_snapshot.extras_of(doc)


def report_failure(refusal: Refusal) -> None:
    print(f"error: {refusal.code}: {refusal.message} {refusal.hint}", file=sys.stderr)
    for line in refusal.stderr_tail or []:
        print(f"  | {line if line.isprintable() else ascii(line)}", file=sys.stderr)


def account_for(provider: Provider, real: Mapping[str, str] | None) -> Account:
    """Of the variants that the values fill, the one that shows the most."""
    manual = provider.discovery.mode is DiscoveryMode.MANUAL
    # Real secrets are never mixed with made-up addresses, nor the other way round.
    values = {**(provider.discovery.env if manual or real is None else {}), **(real or {})}
    lacking = {v.name: [f.name for f in v.fields if f.name not in values] for v in provider.variants}
    filled = [variant for variant in provider.variants if not lacking[variant.name]]
    if not filled:
        fewest = min(lacking.values(), key=len)
        why = "discovery.mode is manual, so pass --env-file with" if real is None else "--env-file lacks"
        raise ConfigError([f"{why} {', '.join(fewest)}"])
    variant = max(filled, key=lambda each: (not each.tools, len(each.fields)))
    public = {field.name: values[field.name] for field in variant.public_fields}
    secrets = {field.name: Secret(values[field.name]) for field in variant.secret_fields}
    return Account(f"{provider.name}/discovery", "", 0, variant, public, secrets)


@contextmanager
def _cache(settings: Settings) -> Iterator[Path]:
    """One for this run, so that the cache of a box that is serving is left alone unless it is named."""
    if os.environ.get("BOX_CACHE_DIR"):
        yield settings.cache_dir
        return
    with tempfile.TemporaryDirectory(prefix="stdio-box-cache-") as temporary:
        yield Path(temporary)


async def _ask(
    settings: Settings, provider: Provider, account: Account, with_extras: bool
) -> tuple[list[Definition], Extras]:
    async with open_starter(settings, provider) as starter, starter.start(account) as running:
        return await running.list_tools(), await running.list_extras() if with_extras else NO_EXTRAS
