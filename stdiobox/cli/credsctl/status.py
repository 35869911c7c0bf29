"""`credsctl status`."""

from argparse import Namespace

from stdiobox.cli.credsctl.output import Output, Subparsers, add_command, facts, table
from stdiobox.cli.credsctl.session import Session
from stdiobox.store.status import LIVE_SECONDS, added_up, live_replicas, of_provider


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
        replicas = [of_provider(body, session.provider.name) for body in replicas]
    whole = added_up(replicas)
    text = facts({name: value for name, value in whole.items() if name != "providers"})
    if each := whole.get("providers"):
        shown = ("status", "error", "shield", "instances", "calls_total")
        text += "\n\n" + table(("provider", *shown), (each[name] | {"provider": name} for name in each))
    if len(replicas) > 1:
        columns = ("replica", "at", "store", "isolation", "instances", "calls_total")
        text += "\n\n" + table(columns, replicas)
    return Output({**whole, "replicas": replicas}, text)
