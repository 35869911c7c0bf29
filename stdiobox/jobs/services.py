"""A provider as the daemon offers it to jobs: its tools, and whether its accounts work."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import trio

from stdiobox import stamps
from stdiobox.accounts.router import needs_reentry, open_account
from stdiobox.calls import CallPath
from stdiobox.instances.mcp_client import ToolCall
from stdiobox.jobs.job import AttachRequest, caller_for
from stdiobox.kinds.cli.errors import refusal_in
from stdiobox.kinds.cli.session import locate
from stdiobox.processes.children import Spawner
from stdiobox.provider import held
from stdiobox.provider.account import Account
from stdiobox.provider.descriptor import RemoteServer, StdioServer
from stdiobox.provider.held import CliServer
from stdiobox.refusals import Refusal
from stdiobox.store.store import Store
from stdiobox.wire.eras import Listings

CHECKS_AT_ONCE = 4

_KINDS = {StdioServer: "stdio", RemoteServer: "remote", CliServer: "cli"}
_STARTING = Refusal("provider_starting", "It has not finished starting.", "`holderctl health` waits for it.")

Report = dict[str, Any]


def verdict(fault: Refusal | None) -> Report:
    return {"healthy": False, "error": fault.as_json()} if fault else {"healthy": True}


@dataclass
class Service:
    calls: CallPath
    store: Store
    spawner: Spawner
    # What the last start, `health` or `reenroll` found.
    last_check: Report = field(default_factory=lambda: verdict(_STARTING))

    @property
    def name(self) -> str:
        return self.calls.provider.name

    @property
    def kind(self) -> str:
        return _KINDS[type(self.calls.provider.server)]

    @cached_property
    def tools(self) -> list[Mapping[str, Any]]:
        """The published tools. A job names its files by path, where the door's callers send them inline."""
        server, tools = self.calls.provider.server, self.calls.catalog.tools.values()
        if not isinstance(server, CliServer):
            return [tool.definition for tool in tools]
        schemas = {each.name: held.input_schema(each, paths=True) for each in server.operations}
        return [{**tool.definition, "inputSchema": schemas[tool.child_name]} for tool in tools]

    def answers(self, order: AttachRequest) -> Listings:
        if not order.tools:
            return self._all_answers
        return Listings(tool for tool in self.tools if order.gives(tool["name"]))

    @cached_property
    def _all_answers(self) -> Listings:
        return Listings(self.tools)

    async def start(self) -> Refusal | None:
        """Install the server, and try the account that a job gets by default. Having none is no fault."""
        fault = None
        try:
            await self._prepare()
            route = await self.calls.router.route(caller_for(), await self.calls.replay_guard.revision())
            await self._try(route.account, held.HEALTH_TOOL)
        except Refusal as refusal:
            fault = refusal
        self._remember(verdict(fault))
        return None if fault and fault.code == "no_credentials_profile" else fault

    async def check(self, profile: str | None, *, reenroll: bool = False) -> Report:
        """Try one account, or each one that is bound to anybody."""
        try:
            await self._prepare()
            profiles = [profile] if profile else await self.store.run(self._bound_profiles)
        except Refusal as refusal:
            return self._remember(verdict(refusal))
        accounts = await self._check_each(profiles, held.REENROLL_TOOL if reenroll else held.HEALTH_TOOL)
        report = {"healthy": all(each["healthy"] for each in accounts.values()), "accounts": accounts}
        return report if profile else self._remember(report)

    def status(self) -> Report:
        supervisor = self.calls.supervisor
        views = {profile: supervisor.view(profile) for profile in sorted(supervisor.profiles())}
        instances = {profile: asdict(view) for profile, view in views.items() if view}
        return {"kind": self.kind, "tools": len(self.tools), **self.last_check, "instances": instances}

    async def _prepare(self) -> None:
        """What can fail with no account at all."""
        await self.spawner.prepare(self.name)
        if isinstance(server := self.calls.provider.server, CliServer):
            locate(server)

    def _remember(self, report: Report) -> Report:
        self.last_check = {**report, "checked_at": stamps.now()}
        return report

    def _bound_profiles(self) -> list[str]:
        with self.store.read() as tx:
            profiles = sorted({binding.profile_id for binding in tx.bindings.all(self.name)})
        if not profiles:
            hint = "Add one with `credsctl profile import`, then `credsctl bind default PROFILE`."
            raise Refusal("no_credentials_profile", f"No account of {self.name} is bound to anybody.", hint)
        return profiles

    def _account(self, profile_id: str) -> Account:
        with self.store.read() as tx:
            if (profile := tx.profiles.get(profile_id)) is None:
                raise Refusal(
                    "profile_not_found", "There is no such profile.", "See `credsctl profile list`."
                )
            if (account := open_account(tx, self.calls.provider, profile)) is None:
                raise needs_reentry(profile_id)
            return account

    async def _check_each(self, profiles: Iterable[str], tool: str) -> dict[str, Report]:
        reports: dict[str, Report] = {profile: {} for profile in profiles}
        waiting = iter(list(reports))

        async def work() -> None:
            for profile in waiting:
                try:
                    await self._try(await self.store.run(self._account, profile), tool)
                    reports[profile] = verdict(None)
                except Refusal as refusal:
                    reports[profile] = verdict(refusal)

        async with trio.open_nursery() as workers:
            for _ in range(min(CHECKS_AT_ONCE, self.calls.supervisor.limit)):
                workers.start_soon(work)
        return reports

    async def _try(self, account: Account, tool: str) -> None:
        await self.calls.supervisor.probe(account)
        if isinstance(self.calls.provider.server, CliServer):
            result = await self.calls.supervisor.call(account, ToolCall(tool, None))
            if refusal := refusal_in(result):
                raise refusal
