"""Gives a command its spawner: the one that `launch` left for it, or an inline one."""

import argparse
import os
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from stdiobox import logs
from stdiobox.kinds import stdio
from stdiobox.processes import owners
from stdiobox.processes.handover import Handover, InstalledServer
from stdiobox.processes.root import kernel, run_dir
from stdiobox.provider.descriptor import Provider
from stdiobox.refusals import Refusal
from stdiobox.settings import ConfigError, Settings

if TYPE_CHECKING:
    from stdiobox.processes.children import Spawner

_NOT_LAUNCHED = "children share this process's uid; `stdio-box launch`, as root, gives each its own"

log = logs.get("spawner")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--spawner", choices=["inline"], help="start children from this process (the default)")
    how.add_argument("--spawner-fd", type=int, metavar="FD", help="the root spawner's socket; set by launch")
    parser.add_argument("--handover-fd", type=int, help=argparse.SUPPRESS)


def is_wrapper(args: argparse.Namespace) -> bool:
    """Whether a spawner has been chosen, by `split` or by hand, so that this process must not split."""
    return args.spawner is not None or args.spawner_fd is not None


def split(
    settings: Settings,
    provider_dirs: Iterable[Path],
    wrapper_argv: Sequence[str],
    uid: int = owners.WRAPPER_UID,
    *,
    optional: Collection[str] = (),
    has_store: bool = True,
) -> NoReturn:
    """Install, start the root spawner, and go on as `stdio-box <wrapper_argv> <spawner arguments>`.

    Where uids cannot be separated the wrapper keeps this one, and logs why. A failed install exits 3;
    for a provider named in `optional` it is raised later, by the spawner's `prepare`.
    """
    from stdiobox.daemon.launch import launch
    from stdiobox.provider.loading import load_provider

    providers = [load_provider(directory) for directory in provider_dirs]
    launch(settings, providers, wrapper_argv, uid, optional, has_store)


@asynccontextmanager
async def open_spawner(
    args: argparse.Namespace | None, settings: Settings, providers: Iterable[Provider]
) -> AsyncIterator["Spawner"]:
    kernel.hide_memory()
    handover = _read_handover(args)
    if args is not None and args.spawner_fd is not None:
        from stdiobox.processes.spawner_client import connect

        if handover is None:
            raise ConfigError(["--spawner-fd is set by `stdio-box launch`; run that instead"])
        async with connect(args.spawner_fd, handover) as client:
            yield client
        return

    from stdiobox.processes.inline_spawner import InlineSpawner

    by_name = {provider.name: provider for provider in providers}
    if handover is None:
        owners.check_dedicated("BOX_RUN_DIR", settings.run_dir)
        programs = {name: stdio.ready_program(settings, each) for name, each in by_name.items()}
        ready = {name: InstalledServer(program) for name, program in programs.items() if program}
        handover = Handover(run_dir.claim(str(settings.run_dir)), ready, why_shared=_NOT_LAUNCHED)
    failures = handover.failures

    def ensure_installed(name: str) -> InstalledServer:
        if name in failures:
            raise Refusal(*failures[name])
        return stdio.ensure_installed(settings, by_name[name])

    log.warning("child_isolation_unavailable", reason=handover.why_shared)
    os.set_inheritable(handover.run_dir.lock, False)
    try:
        yield InlineSpawner(handover.run_dir, handover.servers, ensure_installed)
    finally:
        handover.run_dir.release()


def _read_handover(args: argparse.Namespace | None) -> Handover | None:
    if args is None or args.handover_fd is None:
        return None
    try:
        return Handover.read(args.handover_fd)
    except (OSError, ValueError):
        raise ConfigError(["--handover-fd is set by `stdio-box launch`; run that instead"]) from None
