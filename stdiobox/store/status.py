"""What each running box says about itself, for `credsctl status`."""

import json
import os
import socket
import time
from collections.abc import Mapping
from typing import Any

from stdiobox import stamps
from stdiobox.store.opening import Store
from stdiobox.store.sql import to_json

# A box writes every 10 s. One that has missed two turns and most of a third was killed.
LIVE_SECONDS = 30


def replica_id() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def write_status(store: Store, body: Mapping[str, object]) -> None:
    at, replica = stamps.now(), replica_id()
    text = to_json({**body, "at": at, "replica": replica})
    with store.write() as tx:
        tx.sql.run("DELETE FROM replicas WHERE id = ? OR at < ?", replica, _oldest_live())
        tx.sql.insert("replicas", id=replica, at=at, body=text)
        # The format's own table has room for one box: whichever wrote last.
        tx.sql.run("DELETE FROM status")
        tx.sql.insert("status", body=text)


def clear_status(store: Store) -> None:
    with store.write() as tx:
        tx.sql.run("DELETE FROM replicas WHERE id = ?", replica_id())
        tx.sql.run("DELETE FROM status")


def live_replicas(store: Store) -> list[dict[str, Any]]:
    """Their last status bodies, by id."""
    with store.read() as tx:
        rows = tx.sql.rows("SELECT body FROM replicas WHERE at >= ? ORDER BY id", _oldest_live())
    return [json.loads(body) for (body,) in rows]


def _oldest_live() -> str:
    return stamps.stamp(time.time() - LIVE_SECONDS)
