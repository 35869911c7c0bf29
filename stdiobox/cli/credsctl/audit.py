"""`credsctl audit`. It prints page by page, so a million rows take no more memory than two thousand."""

import json
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import get_args

from stdiobox import stamps
from stdiobox.cli.credsctl.output import Subparsers, add_command, table
from stdiobox.cli.credsctl.session import Session
from stdiobox.refusals import invalid
from stdiobox.store.audit import AuditFilter, StoredRow
from stdiobox.store.records import AuditEvent
from stdiobox.store.store import Store

EVENTS = get_args(AuditEvent)
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
SHOWN = ("at", "event", "outcome", "code", "sub", "profile_id", "tool", "duration_ms", "detail")

Pages = Iterator[Sequence[StoredRow]]


def add_commands(subparsers: Subparsers) -> None:
    examples = ("credsctl audit --since 24h", "credsctl audit --profile atlassian/shared --event refusal")
    parser = add_command(subparsers, "audit", list_audit, *examples)
    parser.add_argument(
        "--since", metavar="AGE", help="a number and s, m, h or d; without it, all that is kept"
    )
    parser.add_argument("--profile", metavar="ID", help="only this profile's rows")
    parser.add_argument("--event", metavar="NAME", help=f"one of {', '.join(EVENTS)}")


def list_audit(args: Namespace, session: Session) -> None:
    """List calls and changes, oldest first."""
    wanted = _filter(args, session)
    with session.open_store() as store:
        pages = _pages(store, wanted)
        # Before anything is printed, so that a store that fails at once gives a clean error.
        pages = chain([next(pages, [])], pages)
        for text in _as_json(pages) if session.as_json else _as_tables(pages):
            sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _filter(args: Namespace, session: Session) -> AuditFilter:
    if args.event is not None and args.event not in EVENTS:
        raise invalid("--event names no kind of audit row.", f"Use one of {', '.join(EVENTS)}.")
    profile_id = args.profile
    if profile_id is not None and "/" not in profile_id:
        profile_id = f"{session.settings.provider or session.provider.name}/{profile_id}"
    provider = session.named and session.provider.name
    return AuditFilter(None if args.since is None else _ago(args.since), profile_id, args.event, provider)


def _ago(age: str) -> str:
    match = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]+)?)([smhd])", age)
    if match is None:
        raise invalid("--since is not an age.", "Write a number and s, m, h or d, such as 30m or 7d.")
    return stamps.stamp(max(0, time.time() - float(match[1]) * UNIT_SECONDS[match[2]]))


def _pages(store: Store, wanted: AuditFilter) -> Pages:
    """A transaction each: a slow reader of the output must not pin the database's log."""
    after, began = None, stamps.now()
    while True:
        with store.read() as tx:
            page = tx.audit.page(wanted, after)
        if not page:
            return
        yield page
        # Or a busy box and a slow reader would keep the listing going for ever.
        if page[0]["at"] > began:
            return
        after = page[-1]


def _as_json(pages: Pages) -> Iterator[str]:
    yield '{"ok": true, "code": 0, "error": null, "result": {"events": ['
    for number, page in enumerate(pages):
        yield (", " if number else "") + json.dumps(page)[1:-1]
    yield "]}}\n"


def _as_tables(pages: Pages) -> Iterator[str]:
    for page in pages:
        yield table(SHOWN, ([row[column] for column in SHOWN] for row in page), "No audit rows match.") + "\n"
