import json
import os
import subprocess

from stdiobox.store.records import AuditRow
from stdiobox.store.store import open_store
from support.box import BIN
from support.waiting import wait_for


def test_a_follower_misses_no_row_that_is_committed_out_of_order(settings, tmp_path):
    env = {"BOX_PROVIDER": "time", "BOX_STORE_KEY": settings.store_key.reveal()}
    env |= {"BOX_STORE_URL": settings.store_url.reveal(), "BOX_DATA_DIR": str(tmp_path)}
    output = tmp_path / "rows"

    def add(name):
        with store.append() as tx:
            tx.audit.add(AuditRow("call", "ok", tool=name))

    def printed():
        return [json.loads(line)["tool"] for line in output.read_text().split("\n")[:-1]]

    def follower_has_looked():
        with store.read() as tx:
            looks = "SELECT array_agg(query_start) FROM pg_stat_activity WHERE pid <> ALL(?)"
            seen.add(str(tx.sql.value(looks, ours)))
        return len(seen) > 4

    with open_store(settings) as store, output.open("w") as file:
        add("first")
        follower = subprocess.Popen(
            [BIN / "credsctl", "audit", "--jsonl", "--follow"], env=os.environ | env, stdout=file
        )
        try:
            wait_for(printed)
            with store.append() as slow:
                slow.audit.add(AuditRow("call", "ok", tool="slow"))
                add("quick")
                with store.read() as tx:
                    ours, seen = [each.sql.value("SELECT pg_backend_pid()") for each in (tx, slow)], set()
                wait_for(follower_has_looked)
                assert printed() == ["first"]
            wait_for(lambda: len(printed()) == 3)
        finally:
            follower.kill()
            follower.wait()
    assert printed() == ["first", "slow", "quick"]
