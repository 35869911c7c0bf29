"""From a provider to the program that its children run."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stdiobox import logs
from stdiobox.processes.handover import Install, InstalledServer
from stdiobox.processes.root.forking import Program
from stdiobox.provider.command import Command, parse_command
from stdiobox.provider.descriptor import Provider, RemoteServer, StdioServer
from stdiobox.provider.locks import check_lock
from stdiobox.refusals import Refusal
from stdiobox.settings import ConfigError, Settings

log = logs.get("install")


def ensure_installed(
    settings: Settings, provider: Provider, installer_uid: int | None = None
) -> InstalledServer:
    """Install the server if it has to be. Blocks; raises Refusal, after logging it."""
    if program := ready_program(settings, provider):
        return InstalledServer(program)
    # Imported late: the wrapper of a launched box never installs, and need not carry this.
    from stdiobox.processes import owners
    from stdiobox.processes.install import installer
    from stdiobox.processes.install.environment import install_env
    from stdiobox.processes.install.recipe import recipe_for

    assert isinstance(provider.server, StdioServer)
    with _logging_failure(provider):
        recipe = recipe_for(provider, provider.server, locked_command(settings, provider))
        env = install_env(settings, os.environ, own_uid=installer_uid is not None)

        def work() -> Install:
            return installer.install(recipe, settings.cache_dir, env, settings.install_timeout_seconds)

        done = work() if installer_uid is None else Install(**owners.run(installer_uid, lambda: vars(work())))
    return InstalledServer(recipe.program(installer.tree_of(recipe, settings.cache_dir)), done)


def ready_program(settings: Settings, provider: Provider) -> Program | None:
    """The program, unless it is one that must be installed."""
    server, ours = provider.server, os.path.dirname(sys.executable)
    if settings.debug and settings.child_argv_override:
        argv = _override(settings.child_argv_override)
        if not isinstance(server, StdioServer):
            return Program(argv, [ours], {})
        # Nothing is installed, so the command need not name a release.
        with suppress(Refusal):
            argv += _command(settings, provider, server).arguments
        return Program(argv, [ours], server.static_env)
    if isinstance(server, StdioServer):
        return None
    # -P: the child's working directory is its home, and no source of modules.
    if isinstance(server, RemoteServer):
        return Program([sys.executable, "-P", "-m", "stdiobox.bridges.http_bridge", "--child"], [ours], {})
    found = shutil.which(server.program)
    path = [os.path.dirname(os.path.abspath(found))] if found else []
    return Program([sys.executable, "-P", "-m", "stdiobox.kinds.cli.runner.server"], [*path, ours], {})


def locked_command(settings: Settings, provider: Provider) -> Command:
    """The command that is to run, once the lock is seen to pin it. Raises Refusal."""
    assert isinstance(provider.server, StdioServer)
    command = _command(settings, provider, provider.server)
    check_lock(provider, command)
    return command


def _command(settings: Settings, provider: Provider, server: StdioServer) -> Command:
    """BOX_COMMAND is meant for the provider that the settings name, if they name one."""
    named = settings.provider in ("", provider.name) or settings.provider_dir == provider.directory
    return parse_command(settings.command if settings.command and named else server.command)


def _override(text: str) -> list[str]:
    try:
        program, *arguments = [text] if os.path.exists(text) else shlex.split(text)
    except ValueError:
        raise ConfigError(["BOX_CHILD_ARGV_OVERRIDE must be the path of a program"]) from None
    return [os.path.abspath(shutil.which(program) or program), *arguments]


@contextmanager
def _logging_failure(provider: Provider) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        log.error("provider_install_failed", provider=provider.name, **refusal.as_json())
        raise
