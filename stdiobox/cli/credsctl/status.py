"""`credsctl status`."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from stdiobox.cli.credsctl.output import Output, Subparsers, add_command, facts, table
from stdiobox.cli.credsctl.session import Session
from stdiobox.store.status import LIVE_SECONDS, live_replicas

Body = dict[str, Any]


def add_commands(subparsers: Subparsers) -> None:
    add_command(subparsers, "status", show_status, "credsctl status")


def show_status(args: Namespace, session: Session) -> Output:
    """Show what the running box last said about itself.

    With several replicas the counts are their sums, and each is listed.
    """
    with session.open_store() as store:
        replicas = live_replicas(store)
    if not replicas:
        text = f"not running: no box has written its status to this store in the last {LIVE_SECONDS} s."
        return Output({"status": "not running"}, text)
    if session.named is not None:
        replicas = [_of_provider(body, session.provider.name) for body in replicas]
    whole = _whole(replicas)
    text = facts({name: value for name, value in whole.items() if name != "providers"})
    if each := whole.get("providers"):
        shown = ("status", "error", "shield", "instances", "calls_total")
        text += "\n\n" + table(("provider", *shown), ([name, *map(each[name].get, shown)] for name in each))
    if len(replicas) > 1:
        columns = ("replica", "at", "store", "isolation", "instances", "calls_total")
        text += "\n\n" + table(columns, ([body.get(column) for column in columns] for body in replicas))
    return Output({**whole, "replicas": replicas}, text)


def _of_provider(body: Body, name: str) -> Body:
    if "providers" not in body:
        return body
    own: Body = body["providers"].get(name, {"status": "not running"})
    return own | {"at": body["at"], "replica": body["replica"]}


def _whole(replicas: Sequence[Body]) -> Body:
    """Counts are added up. Everything else is as the replica that wrote last has it."""
    newest = max(replicas, key=lambda body: str(body["at"]))
    counts = [
        name for name in newest if name.endswith(("_total", "_by_code")) or name in ("instances", "spares")
    ]
    each = {
        provider: _whole(
            [_of_provider(body, provider) for body in replicas if provider in body.get("providers", ())]
        )
        for provider in newest.get("providers", ())
    }
    return (
        newest
        | ({"providers": each} if each else {})
        | {name: _total([body[name] for body in replicas if name in body]) for name in counts}
    )


def _total(values: Sequence[Any]) -> Any:
    if isinstance(values[0], dict):
        names = dict.fromkeys(name for value in values for name in value)
        return {name: _total([value[name] for value in values if name in value]) for name in names}
    return sum(values)
