"""A third party's stdio server, installed from its lock."""

import os
from collections.abc import Mapping
from contextlib import suppress

from stdiobox import logs
from stdiobox.kinds.base import Kind
from stdiobox.processes import owners
from stdiobox.processes.handover import Install, InstalledServer
from stdiobox.processes.install.recipe import Recipe, recipe_for
from stdiobox.processes.root.forking import Program
from stdiobox.provider.account import Account
from stdiobox.provider.command import Command, Installer, parse_command
from stdiobox.provider.descriptor import Provider, StdioServer
from stdiobox.provider.locks import check_lock
from stdiobox.refusals import Refusal
from stdiobox.settings import Settings

log = logs.get("install")


class Stdio(Kind):
    name = "stdio"

    def __init__(self, provider: Provider, settings: Settings, server: StdioServer) -> None:
        super().__init__(provider, settings)
        self._server = server
        self.installer_programs = ("node", "npm") if server.lock == Installer.NPX.lock else ()

    def program(self) -> Program | None:
        if (override := super().program()) is None:
            return None
        argv = list(override.argv)
        # Nothing is installed, so the command need not name a release.
        with suppress(Refusal):
            argv += self._command().arguments
        return Program(argv, override.path, self._server.static_env)

    def recipe(self) -> Recipe | None:
        if self.program():
            return None
        check_lock(self.provider, command := self._command())
        return recipe_for(self.provider, self._server, command)

    def ensure_installed(self, installer_uid: int | None = None) -> InstalledServer:
        try:
            recipe = self.recipe()
            return self._install(recipe, installer_uid) if recipe else super().ensure_installed()
        except Refusal as refusal:
            log.error("provider_install_failed", provider=self.provider.name, **refusal.as_json())
            raise

    def launch(self, account: Account, values: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        given = [field for field in account.variant.fields if field.name in values]
        arguments = [word for field in given if field.arg for word in (field.arg, values[field.name])]
        variables = {field.name: values[field.name] for field in given if not field.arg}
        return arguments, {**self._server.static_env, **variables}

    def _install(self, recipe: Recipe, uid: int | None) -> InstalledServer:
        # Imported late: the daemon of a launched box never installs, and need not carry this.
        from stdiobox.processes.install import environment, installer

        settings = self.settings
        env = environment.install_env(settings, os.environ, own_uid=uid is not None)

        def work() -> Install:
            return installer.install(recipe, settings.cache_dir, env, settings.install_timeout_seconds)

        done = work() if uid is None else Install(**owners.run_as(uid, lambda: vars(work())))
        return InstalledServer(recipe.program(installer.tree_of(recipe, settings.cache_dir)), done)

    def _command(self) -> Command:
        """BOX_COMMAND is meant for the provider that the settings name, if they name one."""
        settings, provider = self.settings, self.provider
        named = settings.provider in ("", provider.name) or settings.provider_dir == provider.directory
        return parse_command(settings.command if settings.command and named else self._server.command)
