"""Start the child once, in a slot and with no account, and print what came of it as JSON.

It needs BOX_DEBUG=1 and a provider. Like launch, it installs the server and as root gives the child a
uid of its own. It opens no store, and can run beside the box.

Exit status: 1 when the child does not answer the handshake, 2 for a wrong setting, 3 for a failed install.
"""

import argparse
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

import trio

from stdiobox import logs
from stdiobox import settings as table
from stdiobox.counters import Counters
from stdiobox.daemon import spawning
from stdiobox.egress.shield import open_shield
from stdiobox.instances.starter import Starter
from stdiobox.processes.children import Child, ChildLaunch, Slot, Slots, Spawner
from stdiobox.processes.root.forking import OWN_VARIABLES
from stdiobox.provider.account import Account
from stdiobox.provider.descriptor import Provider, Variant
from stdiobox.provider.loading import load_provider
from stdiobox.provider.served import provider_dir
from stdiobox.refusals import Refusal
from stdiobox.settings import ConfigError, Settings

NO_ACCOUNT = Account("debug-spawn", "", 0, Variant("none", "No account"), {}, {})
# What a server writes to stderr as it starts may trail its answer.
STDERR_SECONDS = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    spawning.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    settings = table.load(os.environ)
    problems = [] if settings.debug else ["BOX_DEBUG must be 1 for debug-spawn"]
    if settings.provider_dir == table.PACKAGES_DIR:
        problems.append("BOX_PROVIDER or BOX_PROVIDER_DIR is required")
    if problems:
        raise ConfigError(problems)
    logs.setup(settings.log_level)
    if not spawning.is_wrapper(args):
        spawning.split(settings, [provider_dir(settings)], ["debug-spawn"], has_store=False)
    report = trio.run(_try_child, args, settings, load_provider(provider_dir(settings)))
    print(json.dumps(report, indent=2))
    return 1 if "error" in report else 0


async def _try_child(args: argparse.Namespace, settings: Settings, provider: Provider) -> dict[str, object]:
    async with (
        spawning.open_spawner(args, settings, [provider]) as spawner,
        open_shield(settings, spawner, lambda _row: None) as shield,
    ):
        report: dict[str, object] = {"isolation": spawner.isolation, "shield": shield.mode(provider).value}
        watched = cast(Spawner, _Watched(spawner, report))
        try:
            async with Starter(provider, watched, Slots(), shield, settings, Counters()).start(
                NO_ACCOUNT
            ) as child:
                await trio.sleep(STDERR_SECONDS)
                report |= {"handshake": json.loads(child.client.greeting), "stderr": child.log.tail()}
        except Refusal as refusal:
            stderr = refusal.extra.get("stderr_tail", [])
            report |= {"handshake": None, "stderr": stderr, "error": refusal.message}
    return report


class _Watched:
    """A spawner that notes how its child was started, which matters most when the handshake then fails."""

    def __init__(self, spawner: Spawner, report: dict[str, object]) -> None:
        self._spawner = spawner
        self._report = report

    def __getattr__(self, name: str) -> Any:
        return getattr(self._spawner, name)

    @asynccontextmanager
    async def child(self, slot: Slot, launch: ChildLaunch) -> AsyncIterator[Child]:
        async with self._spawner.child(slot, launch) as child:
            names = sorted({*OWN_VARIABLES, *launch.env})
            self._report |= {"slot": slot.number, "uid": child.uid, "environment": names}
            yield child
