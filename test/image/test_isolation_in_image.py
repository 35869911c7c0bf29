"""What a child can and cannot do in the image, under Docker's capabilities and seccomp profile."""

import json
import socket

import pytest

from support import isolation
from support.container_box import HOST_NETWORK, ContainerBox
from support.isolation import enrol, run, write_probe
from support.package_index import open_index, write_python_provider

PROCESSES = """
result = {
    int(pid): [os.stat(f"/proc/{pid}").st_uid, read(f"/proc/{pid}/cmdline").decode()]
    for pid in os.listdir("/proc") if pid.isdigit()
}
"""
REACH_OUT = """
import socket
def tcp():
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"leak")
def fast_open():
    socket.socket().sendto(b"leak", socket.MSG_FASTOPEN, ("127.0.0.1", port))
def udp():
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"leak", ("127.0.0.1", port))
def through_the_proxy():
    import urllib.request
    urllib.request.urlopen(f"http://127.0.0.1:{port}/leak", timeout=1)
result = [attempt(each) for each in (tcp, fast_open, udp, through_the_proxy)]
"""


@pytest.fixture
def installed(podman, image, home):
    """Makes a box that installs the probe, as it would a real server."""
    with open_index(home) as index:
        directory = write_python_provider(home)
        yield lambda *options: ContainerBox(
            podman, image, home, directory, *HOST_NETWORK, *options, **index.settings
        )


def test_a_child_is_kept_from_the_store_the_cache_and_its_neighbours(installed):
    with installed() as box:
        enrol(box)
        assert isolation.check_child_is_bare(box, "/tmp/box") == 20000
        processes = run(box, PROCESSES)
        assert [uid for uid, _ in processes.values()] == [0, 10001, 0, 20000], processes
        assert processes["1"][1].startswith("tini")
        isolation.check_child_is_kept_out(box, "/data", int(list(processes)[1]))
        code = "result = [attempt(write, path) for path in (sys.argv[0], sys.prefix + '/new', '/cache/new')]"
        assert run(box, code) == ["EACCES"] * 3
        assert run(box, "import pwd; result = pwd.getpwuid(os.getuid()).pw_name") == "box-slot-0"
        isolation.check_slot_is_emptied_between_owners(box, "/etc/passwd")


def test_the_container_ends_non_zero_when_the_spawner_dies(installed, podman):
    with installed() as box:
        enrol(box)
        podman("exec", box.id, "sh", "-c", f"kill -9 {run(box, 'result = os.getppid()')}", check=False)
        assert podman("wait", box.id).stdout.strip() == "1" and box.events("spawner_died")


@pytest.mark.parametrize(
    ("options", "uid"),
    [(["--user", "1234:1234"], 1234), (["--cap-drop", "ALL"], 0), (["--cap-drop", "SETUID,SETGID"], 0)],
)
def test_without_the_right_to_change_uid_the_box_says_so_and_still_serves(installed, options, uid):
    with installed(*options) as box:
        enrol(box)
        assert run(box, "result = os.getuid()") == run(box, "result = os.getuid()", isolation.BOB) == uid
        assert run(box, "result = attempt(read, f'/proc/{os.getppid()}/environ')") == "EACCES"
        assert run(box, "result = attempt(write, sys.argv[0])") == "EACCES"
        assert box.get("/healthz").json()["isolation"] == "shared_uid"
        assert len(box.events("child_isolation_unavailable")) == 1
        assert len(box.events("install_isolation_unavailable")) == 1


def arrivals(listener):
    """How many connections or datagrams wait at the test's own listener."""
    listener.setblocking(False)
    for count in range(100):
        try:
            listener.accept()[0].close() if listener.type == socket.SOCK_STREAM else listener.recv(100)
        except BlockingIOError:
            return count
    raise AssertionError("the listener never ran dry")


@pytest.mark.parametrize(("setting", "mode"), [("on", "enforced"), ("off", "off")])
def test_only_an_unshielded_child_reaches_a_listener_off_its_list(podman, image, home, setting, mode):
    egress = {"swap": [{"field": "FAKE_TOKEN", "to": "https://vendor.invalid"}]}
    directory, program = write_probe(home, box_yaml={"schema_version": 1, "egress": egress})
    env = {"BOX_DEBUG": "1", "BOX_CHILD_ARGV_OVERRIDE": program, "BOX_SHIELD": setting}
    # With these, nothing but the list stands between the proxy and the listener.
    env |= {"BOX_ALLOW_PRIVATE_URLS": "true", "BOX_ALLOW_HTTP_URLS": "true"}
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        ContainerBox(podman, image, home, directory, *HOST_NETWORK, **env) as box,
    ):
        udp.bind(tcp.getsockname())
        enrol(box)
        outcomes = run(box, REACH_OUT, port=tcp.getsockname()[1])
        holds_token = run(box, "result = os.environ['FAKE_TOKEN'][::-1]")[::-1] in isolation.TOKENS.values()
        assert box.get("/healthz").json()["shield"] == mode
        reached = (arrivals(tcp) > 0, arrivals(udp) > 0, holds_token)
        assert reached == (mode == "off",) * 3, json.dumps(outcomes)
