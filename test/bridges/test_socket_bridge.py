"""The bridge as a process, against a socket that the test plays by hand."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import pytest

BRIDGE = [sys.executable, "-m", "stdiobox.bridges.socket_bridge"]
PATIENCE_SECONDS = 60


class Peer:
    """The daemon's end of one connection."""

    def __init__(self, connection):
        self.socket = connection
        self.socket.settimeout(PATIENCE_SECONDS)
        self._lines = connection.makefile("rb")

    def read(self):
        return self._lines.readline()

    def answer(self, request_id, **body):
        self.socket.sendall(json.dumps({"jsonrpc": "2.0", "id": request_id, **body}).encode() + b"\n")

    def close(self):
        self._lines.close()
        self.socket.close()


class Rig:
    def __init__(self, stack):
        self._stack = stack
        self.path = stack.enter_context(tempfile.TemporaryDirectory()) + "/job.sock"
        self.listener = stack.enter_context(socket.create_server(self.path, family=socket.AF_UNIX))
        self.listener.settimeout(PATIENCE_SECONDS)
        environment = {**os.environ, "HOLDER_JOB_SOCKET": self.path}
        self.bridge = stack.enter_context(
            subprocess.Popen(BRIDGE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        )
        stack.callback(self.bridge.kill)

    def accept(self):
        peer = Peer(self.listener.accept()[0])
        self._stack.callback(peer.close)
        return peer

    def write(self, line):
        self.bridge.stdin.write(line)
        self.bridge.stdin.flush()

    def ask(self, request_id):
        self.write(json.dumps({"jsonrpc": "2.0", "id": request_id, "method": "ping"}).encode() + b"\n")

    def read(self):
        return json.loads(self.bridge.stdout.readline())


@pytest.fixture
def rig():
    with ExitStack() as stack:
        yield Rig(stack)


def test_calls_run_side_by_side_and_lines_pass_unchanged(rig):
    peer = rig.accept()
    exact = b'{"jsonrpc":"2.0","id":"a","method":"x","params":{"n":1.00000000000000000001}}\n'
    rig.write(exact)
    rig.ask(0)
    assert peer.read() == exact
    assert json.loads(peer.read())["id"] == 0
    peer.answer(0, result={})
    assert rig.read()["id"] == 0
    peer.answer("a", result={})
    assert rig.read()["id"] == "a"


def test_a_request_that_meets_an_idle_close_goes_out_once_on_a_new_connection(rig):
    first = rig.accept()
    first.socket.shutdown(socket.SHUT_RD)
    rig.ask(1)
    assert first.read() == b""
    first.close()
    second = rig.accept()
    assert json.loads(second.read())["id"] == 1
    second.answer(1, result={})
    assert rig.read() == {"jsonrpc": "2.0", "id": 1, "result": {}}


def test_a_call_that_the_daemon_received_is_failed_and_never_repeated(rig):
    first = rig.accept()
    rig.ask(1)
    first.read()
    first.socket.sendall(b'{"jsonrpc":"2.0","id":1,"res')
    first.close()
    lost = rig.read()
    assert (lost["id"], lost["error"]["data"]["reason"]) == (1, "connection_lost")
    rig.ask(2)
    assert json.loads(rig.accept().read())["id"] == 2


def test_pending_calls_finish_after_stdin_closes(rig):
    peer = rig.accept()
    rig.write(b'{"jsonrpc":"2.0","id":7,"method":"ping"}')
    rig.bridge.stdin.close()
    assert json.loads(peer.read())["id"] == 7
    assert peer.read() == b""
    peer.answer(7, result={})
    peer.close()
    assert rig.read()["result"] == {}
    assert rig.bridge.wait(PATIENCE_SECONDS) == 0


def test_the_reason_for_a_hang_up_answers_each_pending_call_but_not_a_cancelled_one(rig):
    peer = rig.accept()
    rig.ask(1)
    rig.ask(2)
    rig.write(b'{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}\n')
    rig.bridge.stdin.close()
    assert all(peer.read() for _ in range(3))
    refusal = {"code": 1003, "message": "Detached.", "data": {"reason": "detached"}}
    peer.answer(None, error=refusal)
    peer.close()
    assert [json.loads(line) for line in rig.bridge.stdout] == [{"jsonrpc": "2.0", "id": 2, "error": refusal}]


def test_a_bridge_whose_job_was_detached_does_not_join_the_next_one_at_that_path(rig):
    peer = rig.accept()
    refusal = {"code": 1003, "message": "Detached.", "data": {"reason": "detached"}}
    peer.answer(None, error=refusal)
    peer.close()
    for request_id in (1, 2):
        rig.ask(request_id)
        assert rig.read() == {"jsonrpc": "2.0", "id": request_id, "error": refusal}
    rig.listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        rig.accept()


def test_a_line_that_is_not_json_and_a_socket_that_is_gone_get_errors(rig):
    rig.accept().close()
    os.unlink(rig.path)
    for line in (b"hello\n", b"\xff\xfe{\n", b"[" * 100_000 + b"\n"):
        rig.write(line)
        assert rig.read()["error"]["code"] == -32700
    rig.ask(1)
    assert rig.read()["error"]["data"] == {"reason": "detached"}


@pytest.mark.parametrize("name", ["absent.sock", "x" * 200])
def test_without_its_socket_the_bridge_says_what_to_check(tmp_path, name):
    done = subprocess.run([*BRIDGE, "--socket", tmp_path / name], input="", capture_output=True, text=True)
    assert done.returncode == 1
    assert "is mounted" in done.stderr
    assert "Traceback" not in done.stderr
