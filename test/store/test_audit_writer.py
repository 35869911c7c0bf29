"""The journal while the disk takes nothing. test/real/store fills a real one."""

import json
import time

import pytest
import trio

from stdiobox.refusals import Refusal
from stdiobox.store import audit_writer as journal_module
from stdiobox.store.audit_writer import open_audit_writer
from stdiobox.store.records import AuditRow
from stdiobox.store.replay_guard import open_replay_guard
from stdiobox.store.store import open_store
from support.stores import audit_rows


@pytest.fixture
def store(settings, monkeypatch):
    monkeypatch.setattr(journal_module, "ADMIT_ROWS", 3)
    monkeypatch.setattr(journal_module, "QUEUE_ROWS", 5)
    monkeypatch.setattr(journal_module, "RETRY_SECONDS", 0.01)
    with open_store(settings) as opened:
        with opened.write() as tx:
            tx.sql.run("CREATE TRIGGER full BEFORE INSERT ON audit BEGIN SELECT RAISE(ABORT, 'no room'); END")
        yield opened


def logged(capsys):
    text = capsys.readouterr().err
    assert "ann@example.com" not in text
    return [json.loads(line) for line in text.splitlines() if "store_created" not in line]


async def test_rows_wait_then_calls_are_refused_then_all_recovers(store, settings, capsys):
    async with (
        open_audit_writer(store, settings) as audit_writer,
        open_replay_guard(store, audit_writer, settings) as replay_guard,
    ):
        for number in range(6):
            assert audit_writer.has_room == (number < 3)
            audit_writer.record(AuditRow("call", "ok", sub="ann@example.com", tool=str(number)))
        with pytest.raises(Refusal, match="no room"):
            await audit_writer.flush()
        with pytest.raises(Refusal, match="audit rows are waiting") as refused:
            await replay_guard.spend("refused", time.time() + 270)
        assert refused.value.extra["retryable"] and not await replay_guard.ready()

        with store.write() as tx:
            tx.sql.run("DROP TRIGGER full")
        with trio.fail_after(60):
            while not await replay_guard.ready():
                await trio.sleep(0.01)
        assert await replay_guard.spend("refused", time.time() + 270) == 0
    assert [row["tool"] for row in audit_rows(store)] == list("01234")
    [overflow] = [line for line in logged(capsys) if line["event"] == "audit_row_unwritten"]
    assert (overflow["tool"], overflow["sub_hash"]) == ("5", store.keys.sub_hash("ann@example.com"))


async def test_rows_that_cannot_be_written_by_the_end_go_to_the_log(store, settings, capsys):
    async with open_audit_writer(store, settings) as audit_writer:
        audit_writer.record(AuditRow("call", "ok", sub="ann@example.com", tool="last"))
    assert [(line["event"], line.get("tool")) for line in logged(capsys)] == [
        ("audit_write_failed", None),
        ("audit_row_unwritten", "last"),
    ]
