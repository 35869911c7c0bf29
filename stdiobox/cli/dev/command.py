"""Try a provider on this machine, with no door and no settings.

Installs the server, serves it on loopback behind a printed token, and prints a config for an MCP
client. Keys and accounts are kept under ~/.local/state/stdio-box (or XDG_STATE_HOME).

examples:
  stdio-box dev time
  stdio-box dev time --call get_current_time --arguments '{"timezone": "Europe/Paris"}'
  stdio-box dev notion                  prints a link to a form for the token
  stdio-box dev ./my-provider --as ann@example.com --role editor --call creds_whoami
  credsctl --dev time bindings          the same box, from the operator's side
"""

import argparse
import json
import os
import shlex
import socket
import sys
from contextlib import nullcontext, redirect_stderr, suppress
from dataclasses import dataclass, replace

import trio

from stdiobox import logs
from stdiobox import settings as settings_table
from stdiobox.accounts.routing import Caller
from stdiobox.cli.dev import account, call
from stdiobox.cli.dev.plain_log import PlainLog
from stdiobox.cli.dev.state import DevState, open_state
from stdiobox.daemon.core import ServedProvider
from stdiobox.daemon.serve import open_box
from stdiobox.daemon.spawning import open_spawner
from stdiobox.front.auth.admission import Admission
from stdiobox.front.auth.fixed import FixedCaller
from stdiobox.front.auth.gate import Gate
from stdiobox.provider.catalog import load_catalog
from stdiobox.provider.served import ProviderSelection
from stdiobox.refusals import Refusal, invalid
from stdiobox.settings import ConfigError, Settings
from stdiobox.tasks import background, on_signal
from stdiobox.wire.server import Server, listen

LOOPBACK = "127.0.0.1"
AUDIENCE = "stdio-box-dev"
DEFAULT_SUBJECT = "dev@localhost"
TOOLS_NAMED = 2
EXIT_INTERRUPTED = 130


@dataclass(frozen=True)
class DevRun:
    """One run of the command. `request` is the call that it is to make, if any."""

    args: argparse.Namespace
    state: DevState
    settings: Settings
    caller: Caller
    wish: account.WantedAccount | None
    request: bytes | None

    def command(self, program: str = "stdio-box dev") -> str:
        return f"{program} {shlex.quote(self.args.provider)}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("provider", metavar="PROVIDER", help="a shipped provider's name, or a directory")
    parser.add_argument("--port", type=_port, help="default: the port of the last run, or a free one")
    parser.add_argument("--verbose", action="store_true", help="show the box's whole log, as JSON lines")
    who = parser.add_argument_group("the caller")
    who.add_argument(
        "--as", dest="subject", default=DEFAULT_SUBJECT, help="an email or svc:NAME (default: %(default)s)"
    )
    who.add_argument("--role", action="append", default=[], help="a role of the caller; may be repeated")
    account = parser.add_argument_group("the default account")
    account.add_argument("--variant", help="the variant to make an account of")
    account.add_argument(
        "--field", action="append", default=[], type=_field, metavar="NAME=VALUE", help="a non-secret field"
    )
    call = parser.add_argument_group("one call, instead of serving")
    call.add_argument("--call", metavar="TOOL", help="call this tool, print the result and exit")
    call.add_argument("--arguments", metavar="JSON", help="the tool's arguments, a JSON object")
    call.add_argument("--json", action="store_true", help="print the whole result, not only its text")


def run(args: argparse.Namespace) -> int:
    if args.call is None and (args.arguments is not None or args.json):
        raise invalid("--arguments and --json belong to a call.", "Add --call TOOL.")
    caller = Caller.parse(args.subject, args.role)
    state = open_state(args.provider)
    catalog = load_catalog(state.provider)
    wish = account.wish_from(state.provider, args.variant, dict(args.field))
    request = None if args.call is None else call.request_for(catalog, args.call, args.arguments)
    with _listener(args, state) as listener:
        settings = _settings(state, listener.getsockname()[1])
        logs.setup(settings.log_level)
        with nullcontext() if args.verbose else redirect_stderr(PlainLog(sys.stderr)):
            return trio.run(_until_signal, DevRun(args, state, settings, caller, wish, request), listener)


async def _until_signal(session: DevRun, listener: socket.socket) -> int:
    with trio.CancelScope() as running:
        async with on_signal(running.cancel):
            return await _run_box(session, listener)
    return EXIT_INTERRUPTED if session.request else 0


async def _run_box(session: DevRun, listener: socket.socket) -> int:
    settings, provider = session.settings, session.state.provider
    admission = Admission(lambda own, _path: FixedCaller(Gate(own), session.caller))
    async with (
        open_spawner(settings, [provider]) as spawner,
        open_box(settings, ProviderSelection([provider]), spawner, admission) as box,
    ):
        spawner.hurry()
        [host] = box.daemon.hosts
        plan = await account.plan(host.accounts, session.wish)
        await spawner.prepare(provider.name)
        link = await account.set_up(host.accounts, *plan) if plan else None
        server = Server(listener, box.handler)
        if session.request is None:
            print(await _welcome(session, host, link), flush=True)
            await server.run()
            return 0
        async with background(server.run):
            return await _call(session, session.request, host, needs_form=link is not None)


async def _call(session: DevRun, request: bytes, host: ServedProvider, *, needs_form: bool) -> int:
    tool, found = session.args.call, await host.router.resolve(session.caller)
    # The box's own refusals send a caller to an administrator, who here is the caller.
    if tool in host.catalog.tools and (needs_form or not session.args.json):
        if found.choice is None:
            raise Refusal("no_credentials_profile", _no_account(session))
        if needs_form or found.route is None:
            raise Refusal(
                "profile_needs_reentry",
                f"The account {found.choice.profile} is waiting for its secrets.",
                "Run the same command without --call, and open the link that it prints.",
            )
    account = found.choice.profile if found.choice else "none"
    print(f"calling {tool} as {_who(session.caller)}; account {account}; {_isolation()}", file=sys.stderr)
    result = await trio.to_thread.run_sync(call.send, session.settings, request, abandon_on_cancel=True)
    return call.show(result, as_json=session.args.json)


async def _welcome(session: DevRun, host: ServedProvider, link: str | None) -> str:
    settings, provider, found = session.settings, host.provider, await host.router.resolve(session.caller)
    if link is None and found.choice and found.route is None:
        link = await account.repair(host.accounts, found.choice.profile)
    url, tools = f"http://{settings.host}:{settings.port}/mcp", list(host.catalog.tools)
    more = f" and {len(tools) - TOOLS_NAMED} more" if len(tools) > TOOLS_NAMED else ""
    headers = {"Authorization": f"Bearer {settings.bearer_token.reveal()}"}
    config = {"mcpServers": {provider.name: {"type": "http", "url": url, "headers": headers}}}
    parts = [
        f"{provider.title} is at {url}",
        f"  tools     {', '.join(tools[:TOOLS_NAMED])}{more}, plus creds_*\n"
        f"  caller    {_who(session.caller)}\n"
        f"  account   {found.choice.profile if found.choice else 'none yet'}\n"
        f"  manage    {session.command('credsctl --dev')} profile list\n"
        f"  state     {session.state.directory}\n"
        f"  server    {_isolation()}",
        "Config for your MCP client:",
        json.dumps(config, indent=2),
    ]
    if link:
        minutes = settings.form_ttl_seconds // 60
        parts += [f"The account needs a secret. Enter it on this form within {minutes} minutes:", f"  {link}"]
    elif found.choice is None:
        parts.append(_no_account(session))
    return "\n\n".join([*parts, "Ctrl-C stops the box."])


def _no_account(session: DevRun) -> str:
    ways = account.ways_to_begin(session.state.provider, session.command())
    return f"{session.caller.sub} has no account yet. Start with one of these:\n\n{ways}"


def _who(caller: Caller) -> str:
    return caller.sub + (f" ({', '.join(caller.roles)})" if caller.roles else "")


def _isolation() -> str:
    return f"runs as {'root' if os.geteuid() == 0 else 'you'} (shared_uid)"


def _settings(state: DevState, port: int) -> Settings:
    """BOX_* variables still set limits and the address policy, but never where the box is or who gets in."""
    return replace(
        settings_table.load(os.environ | state.environment()),
        host=LOOPBACK,
        port=port,
        public_base_url=f"http://localhost:{port}",
        run_dir=state.directory / "run",
        allowed_hosts=(),
        bearer_token=state.client_token(),
        identity_audience=AUDIENCE,
        browser_is_caller=True,
    )


def _listener(args: argparse.Namespace, state: DevState) -> socket.socket:
    if args.port is not None:
        try:
            return listen(LOOPBACK, args.port)
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise ConfigError([f"--port {args.port}: {reason}. Leave it out to get a free port."]) from None
    if args.call is not None:
        return listen(LOOPBACK, 0)
    if last := state.last_port():
        with suppress(OSError):
            return listen(LOOPBACK, last)
        print(
            f"Port {last} is taken, so a client config from an earlier run needs the new URL.",
            file=sys.stderr,
        )
    listener = listen(LOOPBACK, 0)
    state.remember_port(listener.getsockname()[1])
    return listener


def _port(text: str) -> int:
    try:
        return settings_table.PORT.parse(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be {settings_table.PORT.accepts}") from None


def _field(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write NAME=VALUE")
    return name.strip().upper(), value
