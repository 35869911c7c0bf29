"""Starts a server as production would, for `wrap` and `upgrade`, and says what stands in its way."""

import re
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from stdiobox.accounts import checks
from stdiobox.accounts.checks import Verdict
from stdiobox.cli import authoring, discovery, unwritable
from stdiobox.cli.dev import state
from stdiobox.daemon.rehearsal import Stage, open_stage
from stdiobox.egress.outbound import Outbound
from stdiobox.instances.instance import ReadyChild
from stdiobox.kinds import kind_of
from stdiobox.provider import extras_snapshot, locks, naming, snapshot
from stdiobox.provider.account import Account
from stdiobox.provider.catalog import needs_task
from stdiobox.provider.command import Installer
from stdiobox.provider.descriptor import Naming, Provider
from stdiobox.provider.snapshot import Definition
from stdiobox.refusals import Refusal, ungrouped
from stdiobox.settings import Settings
from stdiobox.store.records import AuditRow
from stdiobox.wire.extras import Extras

_WRONG_LIBRARY = re.compile(
    r"[ |]*(ImportError|ModuleNotFoundError|AttributeError: (?!'NoneType')|TypeError: .* keyword argument)"
)
_ODD_TOKEN = re.compile(r"(?i)(?=.*(token|jwt|key))(?=.*\b(invalid|not a valid|malformed|format))")


@dataclass(frozen=True)
class Rehearsal:
    stage: Stage
    # What the shield turned away, by host.
    refused: dict[str, str] = field(default_factory=dict)

    @asynccontextmanager
    async def child(self, account: Account) -> AsyncIterator[ReadyChild]:
        async with self.stage.starter(self._note) as starter, starter.start(account) as child:
            yield child
            if cause := unwritable.cause(child.log.tail(), self.stage.tree):
                authoring.warn(f"the server went on after an error. {cause}")

    async def check(self, account: Account, child: ReadyChild | None) -> Verdict:
        """Raises Refusal for a failure that no account's values could mend."""
        call = partial(checks.within_time, child.call) if child else None
        verdict = await checks.run_checks(Outbound(self.stage.settings), account, call)
        if unwritable.cause([verdict.worst.reason], self.stage.tree):
            raise Refusal("check_failed", f"The check fails: {verdict.worst.reason}.")
        return verdict

    def explain(self, refusal: Refusal) -> None:
        """Put the cause in place of the hint, where the server's last words show it."""
        said = [refusal.message, *(refusal.stderr_tail or [])]
        is_python = (self.stage.provider.command or "").startswith(Installer.UVX)
        if cause := unwritable.cause(said, self.stage.tree):
            refusal.hint = cause
        elif cure := kind_of(self.stage.provider, self.stage.settings).cure_for(refusal.message):
            refusal.hint = cure
        elif is_python and any(map(_WRONG_LIBRARY.match, said)):
            refusal.hint = self._mend_the_lock()
        elif any(map(unwritable.NOT_WRITABLE.search, said)):
            refusal.hint += " In the box, a server can write in its home, and not beside its code."
        elif (egress := self.stage.provider.egress) and egress.hidden and any(map(_ODD_TOKEN.match, said)):
            refusal.hint += (
                " It holds a placeholder for its secret. If it parses that, give `wrap` --token-shape or "
                "--keep-prefix; see docs/shield.md."
            )

    def _mend_the_lock(self) -> str:
        """The SDK is the example, since most servers set it no upper bound."""
        majors = [version.partition(".")[0] for version in locks.packages(self.stage.provider).get("mcp", ())]
        bound = f"mcp<{majors[0]}" if majors and majors[0] not in ("0", "1") else "NAME<2"
        return (
            "A package that it needs seems to be missing, or newer than it expects. Add that package or "
            f"hold it back: give `wrap` --with '{bound}', or `upgrade` such a line in requirements.in."
        )

    def _note(self, row: AuditRow) -> None:
        detail = row.detail or {}
        # A made-up address leads nowhere on purpose.
        if not re.search(r"\.invalid(:|$)", host := str(detail.get("host"))):
            self.refused.setdefault(host, str(detail.get("reason")))


@contextmanager
def rehearsing(settings: Settings, provider: Provider) -> Iterator[Rehearsal]:
    """The install is kept where `dev` will look for it. Raises Refusal."""
    with ExitStack() as stack:
        try:
            cache = state.cache_directory()
        except Refusal:
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stdio-box-cache-")))
        for name in locks.skipped_scripts(provider):
            authoring.warn(f"the install script of {name} is not run; whatever needs its work will fail")
        if lacking := locks.not_offered(provider):
            authoring.warn(f"the registry lacks the optional {', '.join(lacking)}, so the lock does too")
        stage = stack.enter_context(open_stage(replace(settings, cache_dir=cache), provider.for_discovery()))
        who = f"as you, since {stage.why_shared}" if stage.why_shared else "under a uid of its own"
        authoring.say(f"Starting the server with read-only code and an empty home, {who}")
        rehearsal = Rehearsal(stage)
        try:
            with ungrouped():
                yield rehearsal
        except Refusal as refusal:
            rehearsal.explain(refusal)
            raise
        finally:
            for host, reason in rehearsal.refused.items():
                authoring.warn(f"the shield kept the server from {host}: {reason}")


async def read_lists(
    child: ReadyChild, provider: Provider, account: Account, real: Mapping[str, str] | None
) -> tuple[list[Definition], Extras]:
    lists = await child.list_tools(), await child.list_extras()
    for refused in child.client.refused_lists:
        cure = " If it needs a working account, give one with --env-file." if real is None else ""
        authoring.warn(f"{refused}, so that list is recorded as empty.{cure}")
    return lists if real is None else discovery.masked(provider, account, *lists)


def write_snapshots(provider: Provider, tools: list[Definition], extras: Extras) -> None:
    documents = {
        snapshot.FILE: snapshot.document(provider, tools),
        extras_snapshot.FILE: extras_snapshot.document(provider, extras),
    }
    authoring.write(provider.directory, {name: snapshot.render(doc) for name, doc in documents.items()})


def unusable_tools(rules: Naming, tools: list[Definition]) -> list[str]:
    """The entries that `tools.hide` needs for what can never run through the box. It warns of each."""
    hidden = []
    for tool in tools:
        name = naming.renamed(rules, tool["name"])
        fault = naming.fault(name)
        why = "it requires a task, and the box relays none" if needs_task(tool) else None
        why = why or (fault and f"its name {fault}; tools.rename can give it another")
        if why and not any(naming.matches(name, pattern) for pattern in rules.hide):
            authoring.warn(f"the tool {tool['name']} is not published: {why}")
            hidden.append(name)
    return hidden
