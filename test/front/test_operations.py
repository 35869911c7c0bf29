import json
import subprocess
from types import SimpleNamespace

import pytest

from stdiobox.counters import Counters
from stdiobox.egress.refusal_log import RefusalLog
from stdiobox.front.operations.events import MAX_QUEUED_EVENTS, Events
from stdiobox.front.operations.metrics import Metrics
from stdiobox.store.records import AuditRow
from support import ops
from support.box import BEARER, Box
from support.waiting import free_port, wait_for


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    box = Box(tmp_path_factory.mktemp("box"), env=ops.settings())
    box.account("fake/ann", "default", FAKE_TOKEN="planted-secret")
    with box:
        yield box
    assert box.process.returncode == 0


def test_only_its_own_token_opens_the_listener(box):
    assert [ops.get(box, "/metrics", token).status_code for token in (BEARER, ops.TOKEN)] == [401, 200]
    assert ops.get(box, "/mcp").status_code == 404


def test_metrics_count_calls_by_tool_and_outcome_and_name_nobody(box):
    box.value("whoami")
    box.refusal("ann@example.com")
    box.refusal("whoami", token="junk")
    text = ops.get(box, "/metrics").text
    assert {
        'stdiobox_calls_total{outcome="ok",tool="whoami"} 1.0',
        'stdiobox_calls_total{outcome="refused",tool="(unknown)"} 1.0',
        'stdiobox_refusals_total{code="identity_rejected"} 1.0',
        'stdiobox_instances{state="running"} 1.0',
        "stdiobox_call_duration_seconds_count 2.0",
        "stdiobox_replay_entries 2.0",
    } <= set(text.splitlines())
    assert "ann" not in text


def test_metrics_count_each_request_that_the_shield_refuses():
    supervisor = SimpleNamespace(view=None, profiles=list, limit=1)
    parts = {"catalog": SimpleNamespace(tools={}), "replay_guard": SimpleNamespace(remembered=0)}
    metrics = Metrics(SimpleNamespace(**parts, supervisor=supervisor, counters=Counters()), (), 1)
    refusals = RefusalLog(metrics.observe)
    for _ in range(3):
        refusals.add("fake/ann", "elsewhere.test", SimpleNamespace(code="egress_refused", reason="unlisted"))
    refusals.flush()
    assert b"stdiobox_egress_refusals_total 3.0" in metrics.render()


def test_credsctl_watch_shows_calls_live_with_no_subject(box):
    argv = [box.bin / "credsctl", "watch", "--json", "--count", "1"]
    box.value("echo")
    with subprocess.Popen(argv, env=box.env, stdout=subprocess.PIPE, text=True) as watcher:
        wait_for(lambda: box.value("echo") and watcher.poll() is not None)
        event = json.loads(watcher.stdout.read())
    assert (watcher.returncode, event["tool"], event["outcome"]) == (0, "echo", "ok")
    assert event["sub_hash"] == box.events("call")[-1]["sub_hash"]
    assert "example.com" not in str(event)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"BOX_OPS_TOKEN": "w" * 32}, "HTTP 401"), ({"BOX_OPS_PORT": str(free_port())}, "No operations")],
)
def test_credsctl_watch_says_why_it_cannot_connect(box, change, words):
    done = subprocess.run(
        [box.bin / "credsctl", "watch"], env=box.env | change, capture_output=True, text=True
    )
    assert (done.returncode, words in done.stderr) == (3, True)


async def test_a_slow_watcher_loses_the_oldest_events_and_is_told():
    events = Events(str)
    with events.watch() as watcher:
        for number in range(MAX_QUEUED_EVENTS + 5):
            events.observe(AuditRow("call", "ok", duration_ms=number))
        assert json.loads(await watcher.next_message()) == {"event": "dropped", "count": 5}
        assert json.loads(await watcher.next_message())["duration_ms"] == 5
