"""The filter, in a real child. Each attempt is also made unconfined, to show that it could have worked."""

import errno
import json
import socket
import struct
from pathlib import Path

import pytest
import trio

from stdiobox.processes.children import ChildLaunch, Slot
from stdiobox.processes.root import confinement
from support import probe_child

PRELUDE = (
    Path(probe_child.__file__).read_text().partition("def answer")[0]
    + """
import ctypes, socket, subprocess, threading
from socket import *
PORT = int(sys.argv[1])
ELSEWHERE = ("127.0.0.1", PORT)
libc = ctypes.CDLL(None, use_errno=True)

def call(*arguments):
    if libc.syscall(*[ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]) < 0:
        raise OSError(ctypes.get_errno(), "")

def peer(sock):
    return "elsewhere" if sock.getpeername() == ELSEWHERE else "proxy"

def dial(sock=None):
    (sock := sock or socket()).connect(ELSEWHERE)
    return peer(sock)

def redial():
    libc.connect((sock := create_connection(ELSEWHERE)).fileno(), bytes(16), 16)  # AF_UNSPEC disconnects
    return dial(sock)
"""
)
ALLOW_ALL = "(code := ctypes.c_uint64(0x7FFF0000_00000006))"
OWN_FILTER = f"(ctypes.c_uint64 * 2)(1, ctypes.addressof(globals().setdefault('code', {ALLOW_ALL})))"
GRANDCHILD = (
    "import socket, sys; print(socket.create_connection(('127.0.0.1', sys.argv[1])).getpeername()[1])"
)
REFUSED = {
    "attempt(socket, AF_INET, SOCK_DGRAM)": "EACCES",
    "attempt(call, 41, AF_INET | 1 << 32, SOCK_DGRAM | 1 << 32, 0)": "EACCES",
    "attempt(socket, AF_UNIX)": "EACCES",
    "attempt(socket, AF_NETLINK, SOCK_RAW)": "EACCES",
    "attempt(socket, AF_INET, SOCK_STREAM, 262)": "EACCES",  # MPTCP
    "attempt(socket, AF_INET6)": "EAFNOSUPPORT",
    "attempt(socketpair, AF_UNIX, SOCK_DGRAM)": "EACCES",
    "attempt(socketpair, AF_UNIX, SOCK_RAW)": "EACCES",
    "attempt(socket().bind, ('127.0.0.1', 0))": "EACCES",
    "attempt(create_connection(ELSEWHERE).listen)": "EACCES",
    "attempt(socket().sendto, b'x', MSG_FASTOPEN, ELSEWHERE)": "EACCES",
    "attempt(socket().sendmsg, [b'x'], [], MSG_FASTOPEN, ELSEWHERE)": "EACCES",
    "attempt(call, 307, -1, 0, 0, MSG_FASTOPEN)": "EACCES",
    "attempt(socket().setsockopt, IPPROTO_IP, IP_OPTIONS, bytes([1] * 4))": "EACCES",
    f"attempt(call, 317, 1, 8, {OWN_FILTER})": "EPERM",
    "attempt(call, 101, 2, 0, 0, 0)": "EPERM",  # ptrace, of no process
    "attempt(call, 311, 0, 0, 0, 0, 0, 0)": "EPERM",  # process_vm_writev, of nothing
    "attempt(call, 438, -1, 0, 0)": "EPERM",  # pidfd_getfd, of no process
}
REDIRECTED = [
    "dial()",
    "dial(socket(AF_INET, SOCK_STREAM, IPPROTO_TCP))",
    "redial()",
    "[t := threading.Thread(target=lambda: r.append(dial())), r := [], t.start(), t.join(), r[0]][-1]",
    f"['proxy', 'elsewhere'][PORT == int(subprocess.check_output([sys.executable, '-c', {GRANDCHILD!r}, sys.argv[1]]))]",  # noqa: E501
]
UNCHANGED = [
    "attempt(socketpair)",
    "attempt(socketpair, AF_UNIX, SOCK_SEQPACKET)",
    "attempt(socket().setsockopt, IPPROTO_TCP, TCP_NODELAY, 1)",
    "[os.get_blocking(libc.socket(AF_INET, SOCK_STREAM | flag, 0)) for flag in (0, SOCK_NONBLOCK)]",
    "[os.get_inheritable(libc.socket(AF_INET, SOCK_STREAM | flag, 0)) for flag in (0, SOCK_CLOEXEC)]",
    "len(os.listdir('/proc/self/fd'))",
]


@pytest.fixture
def proxy():
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        yield listener


@pytest.fixture
def elsewhere():
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture
def evaluate(open_inline, elsewhere):
    async def run(expressions, proxy_port):
        code = f"{PRELUDE}\nprint(json.dumps([eval(each, globals()) for each in {list(expressions)!r}]))"
        launch = ChildLaunch("fake", (code, str(elsewhere.getsockname()[1])), {}, proxy_port)
        async with open_inline() as spawner, spawner.child(Slot(0), launch) as child:
            assert spawner.can_confine
            output = b"".join([data async for data in child.stdout])
            assert output, await child.stderr.receive_some()
            return json.loads(output)

    return run


async def test_every_other_way_to_a_socket_is_refused(evaluate, proxy, elsewhere):
    assert dict(zip(REFUSED, await evaluate(REFUSED, proxy.getsockname()[1]), strict=True)) == REFUSED
    with pytest.raises(BlockingIOError):
        elsewhere.accept()
    unconfined = dict(zip(REFUSED, await evaluate(REFUSED, None), strict=True))
    # A kernel may lack IPv6 by itself.
    assert [each for each, outcome in REFUSED.items() if unconfined[each] == outcome != "EAFNOSUPPORT"] == []


async def test_every_connection_of_every_descendant_ends_at_the_proxy(evaluate, proxy, elsewhere):
    assert set(await evaluate(REDIRECTED, proxy.getsockname()[1])) == {"proxy"}
    with pytest.raises(BlockingIOError):
        elsewhere.accept()
    assert set(await evaluate(REDIRECTED, None)) == {"elsewhere"}


async def test_pairs_and_socket_flags_work_as_ever_and_the_listener_is_not_inherited(evaluate, proxy):
    assert await evaluate(UNCHANGED, proxy.getsockname()[1]) == await evaluate(UNCHANGED, None)


async def test_without_the_proxy_a_socket_fails_closed(evaluate):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert await evaluate(["attempt(socket)"], closed.getsockname()[1]) == ["ECONNREFUSED"]


async def test_a_child_that_dies_while_it_waits_for_a_socket_harms_nobody(open_inline, proxy):
    code = "import signal, socket; signal.setitimer(0, 0.01); [socket.socket().close() for _ in range(100)]"
    launch = ChildLaunch("fake", (f"{code}; signal.pause()",), {}, proxy.getsockname()[1])
    async with open_inline() as spawner, spawner.child(Slot(0), launch) as child:
        with trio.fail_after(60):
            assert await child.wait() == -14


def verdict(call, arch=0xC000003E):
    """Runs the compiled filter as the kernel would, for calls that this kernel may not even have."""
    data = struct.pack("IIQ6Q", call, arch, 0, *[0] * 6)
    steps, at, value = list(struct.iter_unpack("HBBI", confinement.compile_filter(confinement.RULES))), 0, 0
    while True:
        code, if_true, if_false, constant = steps[at]
        at += 1
        if code == 0x06:
            return constant
        if code in (0x20, 0x54):
            value = struct.unpack_from("I", data, constant)[0] if code == 0x20 else value & constant
        else:
            at += if_true if (value == constant if code == 0x15 else value >= constant) else if_false


def test_rings_and_foreign_calling_conventions_get_no_call_at_all():
    absent = confinement.fail(errno.ENOSYS)
    assert [verdict(call) for call in (425, 426, 427)] == [absent] * 3
    assert verdict(0x40000000 | confinement.SOCKET) == verdict(102, arch=0x40000003) == absent
    assert verdict(0) == verdict(102) == confinement.ALLOW
