"""Runs someone else's server for the length of a test."""

import socket
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from support import commands
from support.waiting import wait_for

START_TIMEOUT_SECONDS = 180
STOP_TIMEOUT_SECONDS = 20


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def answers(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=START_TIMEOUT_SECONDS)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except ConnectionError:
            return False


@contextmanager
def daemon(argv, log, is_ready, **popen):
    """Start `argv` beside `log`, wait until it is ready, and stop it on the way out."""
    with log.open("wb") as output:
        process = commands.start(argv, output, **{"cwd": log.parent} | popen)
    try:
        wait_for(lambda: process.poll() is not None or is_ready(), START_TIMEOUT_SECONDS)
        assert process.poll() is None, log.read_text()[-4000:]
        yield process
    finally:
        process.terminate()
        try:
            process.wait(STOP_TIMEOUT_SECONDS)
        finally:
            process.kill()
