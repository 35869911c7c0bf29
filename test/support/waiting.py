"""Waiting for another process, and finding it a port."""

import os
import socket
import time
from itertools import count

import psutil

_ports = count(os.getpid() * 97)


def wait_for(condition, seconds=60):
    """The first true value of `condition()`. The deadline only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return value


def free_port():
    """Below the kernel's own range, so that no outgoing connection takes it before it is used."""
    for _ in range(1000):
        port = 12000 + next(_ports) % 20000
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise AssertionError("no free port")


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
