"""Two boxes on one PostgreSQL, behind haproxy with the shipped configuration."""

import copy
import http.client
import json
import os
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import count
from urllib.parse import urlencode, urlsplit

import psycopg
import pytest

from stdiobox.settings import load as load_settings
from stdiobox.store.audit import AuditFilter
from stdiobox.store.records import LastCheck
from stdiobox.store.store import open_store
from support.box import Box, refusal, sign, tool_request
from support.daemons import answers, daemon
from support.stores import add_profile, audit_rows
from support.waiting import free_port, wait_for
from tools import postgres, testbed

CALLERS = 8
MAX_CALLS_A_CALLER = 20_000
SUBJECTS = [f"user{number}@example.com" for number in range(CALLERS)]


@pytest.fixture
def boxes(cluster, tmp_path):
    env = {"BOX_STORE_URL": cluster.new_store()}
    pair = [Box(tmp_path / name, env=env) for name in "ab"]
    with ExitStack() as running:
        # Together, on an empty database.
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(running.enter_context, pair))
        with open_store(load_settings(pair[0].env)) as store, store.write() as tx:
            # Checked, so that no check adds to the calls that are counted.
            shared = add_profile(
                tx, "shared", "token-one", "fake", "FAKE_TOKEN", last_check=LastCheck(ok=True)
            )
            tx.bindings.put("fake", "default", shared, "test")
        yield pair


@pytest.fixture
def router(boxes, tmp_path):
    """A client like a Box, whose requests go through haproxy."""
    testbed.apt("haproxy")
    client = copy.copy(boxes[0])
    client.port = free_port()
    env = {f"BOX_REPLICA_{number}": f"127.0.0.1:{box.port}" for number, box in enumerate(boxes, 1)}
    env |= {"BOX_ROUTER_BIND": f"127.0.0.1:{client.port}", "PATH": f"{os.environ['PATH']}:/usr/sbin"}
    argv = ["haproxy", "-db", "-f", testbed.CHECKOUT / "tools/haproxy.cfg"]
    with daemon(argv, tmp_path / "haproxy.log", lambda: answers(client.port, "/readyz"), env=env):
        yield client


@dataclass
class Attempt:
    token: str
    began: float
    outcome: str


def call_as(client, subject, token):
    body, headers = tool_request("whoami", token=token)
    try:
        reply = client.request(body, headers | {"X-Keystone-Subject": subject})
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__
    if reply.status != 200:
        return f"HTTP {reply.status}"
    result = reply.json()["result"]
    return refusal(result)["code"] if result.get("isError") else "ok"


@contextmanager
def load(client):
    attempts, done = [], threading.Event()

    def keep_calling(subject):
        for _ in range(MAX_CALLS_A_CALLER):
            token, began = sign("whoami", subject), time.monotonic()
            attempts.append(Attempt(token, began, call_as(client, subject, token)))
            if done.wait(0.005):
                return

    with ThreadPoolExecutor(CALLERS) as threads:
        callers = threads.map(keep_calling, SUBJECTS)
        try:
            yield attempts
        finally:
            done.set()
        list(callers)


def calls_run(*boxes):
    """By the children's own journals. They are not parsed, because this is polled under load."""
    journals = [path for box in boxes for path in box.home.glob("child.jsonl")]
    return sum(path.read_bytes().count(b'"tools/call"') for path in journals)


def wait_for_calls_on(*boxes):
    for box in boxes:
        before = calls_run(box)
        wait_for(lambda box=box, before=before: calls_run(box) >= before + 30)


def test_one_assertion_sent_to_both_at_once_runs_once(boxes):
    def race(number):
        request = tool_request("whoami")
        connections = [box.send(*request) for box in (boxes if number % 2 else boxes[::-1])]
        results = []
        for connection in connections:
            with closing(connection):
                results.append(json.load(connection.getresponse())["result"])
        return sorted(refusal(result)["code"] if result.get("isError") else "ok" for result in results)

    with ThreadPoolExecutor(CALLERS) as threads:
        assert list(threads.map(race, range(1000))) == [["identity_rejected", "ok"]] * 1000
    assert calls_run(*boxes) == 1000 and all(calls_run(box) for box in boxes)


def test_a_rolling_restart_loses_no_call(boxes, router):
    with load(router) as attempts:
        wait_for_calls_on(*boxes)
        for box in boxes:
            assert box.stop() == 0
            # The next is stopped as soon as this one answers, before the router can know that it does.
            box.start()
        wait_for_calls_on(*boxes)
    assert {attempt.outcome for attempt in attempts} == {"ok"}
    assert calls_run(*boxes) == len(attempts)
    with open_store(load_settings(boxes[0].env)) as store:
        wait_for(lambda: len(audit_rows(store, AuditFilter(event="call"))) == len(attempts))


def test_a_killed_replica_loses_only_its_calls_in_flight(boxes, router):
    with load(router) as attempts:
        wait_for_calls_on(*boxes)
        boxes[0].process.kill()
        boxes[0].process.wait()
        dead_since = time.monotonic()
        wait_for(lambda: sum(attempt.began > dead_since for attempt in attempts) > 300)
    lost = [attempt for attempt in attempts if attempt.outcome != "ok"]
    assert len(lost) <= CALLERS and all(attempt.began < dead_since for attempt in lost)
    assert len(attempts) - len(lost) <= calls_run(*boxes) <= len(attempts)


def test_a_database_crash_loses_no_acknowledged_change_and_lets_no_replay_in(boxes, router, cluster):
    acknowledged, numbers = [], count()

    def bind_one_more():
        subject = f"user:bound{next(numbers)}"
        if not router.call("creds_bind", {"subject": subject, "profile": "fake/shared"}).get("isError"):
            acknowledged.append(subject)
        return len(acknowledged)

    with load(router) as attempts, ThreadPoolExecutor(1) as threads:
        wait_for_calls_on(*boxes)
        binding = threads.submit(wait_for, lambda: bind_one_more() >= 30)
        wait_for(lambda: len(acknowledged) >= 10)
        cluster.stop()
        try:
            for box in boxes:
                assert (box.get("/readyz").status, box.get("/healthz").status) == (503, 200)
            wait_for(lambda: "'ready' has no server" in (router.home.parent / "haproxy.log").read_text())
            refused = router.refusal("whoami")
            assert (refused["code"], refused["retryable"]) == ("not_available", True)
        finally:
            cluster.start()
        wait_for_calls_on(*boxes)
        binding.result()

    assert {attempt.outcome for attempt in attempts} == {"ok", "not_available"}
    assert {each["subject"] for each in boxes[0].credsctl("bindings")["user"]} >= set(acknowledged)
    paid = [attempt.token for attempt in attempts if attempt.outcome == "ok"]
    with ThreadPoolExecutor(CALLERS) as threads:
        assert set(threads.map(lambda token: call_as(router, token, token), paid)) == {"identity_rejected"}
    assert calls_run(*boxes) == len(paid)
    with open_store(load_settings(boxes[0].env)) as store:

        def audited():
            return sum(row["tool"] == "whoami" for row in audit_rows(store, AuditFilter(event="call")))

        wait_for(lambda: audited() >= len(paid))
        assert audited() == len(paid)
    assert not any(cluster.password in box.log() for box in boxes)


def test_a_caller_has_one_child_over_all_replicas(boxes, router):
    for number, subject in enumerate(SUBJECTS):
        own = {"name": f"own{number}", "variant": "reader", "fields": {"FAKE_USER": subject}}
        boxes[0].value("creds_profile_create", own)
        boxes[0].value("creds_bind", {"subject": f"user:{subject}", "profile": f"fake/own{number}"})

    def children(subject, placed_as):
        body, headers = tool_request("whoami", sub=subject)
        result = router.request(body, headers | placed_as).json()["result"]["structuredContent"]
        assert result["identity"] == subject
        return result["pid"]

    for subject in SUBJECTS:
        assert len({children(subject, {"X-Keystone-Subject": subject}) for _ in range(6)}) == 1
    # The header places the call and nothing more: under others' names the account stays the same.
    assert len({children(SUBJECTS[0], {"X-Keystone-Subject": other}) for other in SUBJECTS}) == 2


def test_a_form_opened_on_one_saves_on_the_other_and_the_next_call_uses_it(boxes):
    first, second = boxes
    path = urlsplit(first.value("creds_profile_rotate", {"profile": "fake/shared"})["form_url"]).path
    assert [box.value("whoami")["token_reversed"] for box in boxes] == ["token-one"[::-1]] * 2
    page = first.get(path)
    csrf = re.search('name="csrf" value="([^"]+)"', page.body.decode())[1]
    headers = {
        "Origin": "https://box.example.com",
        "Cookie": page.headers["Set-Cookie"].partition(";")[0],
        "Content-Type": "application/x-www-form-urlencoded",
    }
    body = urlencode({"csrf": csrf, "FAKE_TOKEN": "token-two"})
    assert second.request(body, headers, path=path).status == 200
    assert [box.value("whoami")["token_reversed"] for box in boxes] == ["token-two"[::-1]] * 2
    # The browser that saved sees its confirmation on either replica, and nothing more is saved.
    assert first.request(body, headers, path=path).status == 200
    assert first.request(body.replace("token-two", "token-three"), headers, path=path).status == 404
    assert first.value("whoami")["token_reversed"] == "token-two"[::-1]
    assert first.get(path).status == 404

    for _ in range(10):
        first.value("creds_unbind", {"subject": "default"})
        assert second.refusal("whoami")["code"] == "no_credentials_profile"
        second.value("creds_bind", {"subject": "default", "profile": "fake/shared"})
        assert first.value("whoami")

    status = first.credsctl("status")
    assert {each["replica"].rpartition(":")[2] for each in status["replicas"]} == {
        str(box.process.pid) for box in boxes
    }
    second.stop()
    assert len(first.credsctl("status")["replicas"]) == 1


def test_a_store_moves_from_sqlite_with_its_accounts_and_spent_assertions(cluster, tmp_path):
    url, spent = cluster.new_store(), sign("whoami")
    with Box(tmp_path) as box:
        box.account("fake/shared", "default", FAKE_TOKEN="token-one")
        box.value("whoami", token=spent)
    before = box.audit()
    copied = box.credsctl("store", "copy", "--to", "-", stdin=f"{url}\n")
    assert (copied["verified"], copied["rows"]["audit"]) == (True, len(before))
    assert box.credsctl("store", "copy", "--to", url, check=False)["code"] == 3

    with Box(tmp_path / "moved", env={"BOX_STORE_URL": url}) as moved:
        assert moved.audit()[:-1] == before
        assert moved.value("whoami")["token_reversed"] == "token-one"[::-1]
        assert moved.refusal("whoami", token=spent)["code"] == "identity_rejected"


def test_credsctl_uses_tls_after_it_gave_up_root_and_its_home(tmp_path):
    with postgres.cluster() as own:
        with psycopg.connect(own.url(), autocommit=True) as connection:
            [(data,)] = connection.execute("SHOW data_directory")
            connection.execute("ALTER SYSTEM SET ssl = on")
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=db -keyout server.key -out server.crt"
        subprocess.run(request.split(), cwd=data, user="postgres", check=True, capture_output=True)
        own.stop()
        own.start()
        box = Box(tmp_path, env={"BOX_STORE_URL": f"{own.url()}?sslmode=require", "HOME": tmp_path})
        (tmp_path / "data").mkdir()
        shutil.chown(tmp_path / "data", "nobody")
        assert box.credsctl("store", "status")["key_state"] == "ok"


def test_a_box_that_starts_before_its_database_waits_for_it(cluster, tmp_path):
    box = Box(tmp_path, env={"BOX_STORE_URL": cluster.new_store()})
    with ExitStack() as running:
        cluster.stop()
        try:
            running.enter_context(box)
            assert (box.get("/readyz").status, box.get("/healthz").status) == (503, 200)
            refusal = box.refusal("whoami")
            assert (refusal["code"], refusal["retryable"]) == ("not_available", True)
        finally:
            cluster.start()
        wait_for(lambda: answers(box.port, "/readyz"))
