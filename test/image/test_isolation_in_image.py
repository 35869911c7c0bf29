"""What a child can and cannot do in the image, under Docker's capabilities and seccomp profile."""

from functools import partial
from pathlib import Path

import pytest

from support import attempts, isolation, providers, trying_child
from support.container_box import HOST_NETWORK, ContainerBox
from support.isolation import ANN, BOB, TOKENS, enrol, run
from support.package_index import open_index, write_python_provider
from support.web_vendor import Bystander, Vendor, write_ca

PROCESSES = """
result = {
    int(pid): [os.stat(f"/proc/{pid}").st_uid, read(f"/proc/{pid}/cmdline").decode()]
    for pid in os.listdir("/proc") if pid.isdigit()
}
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
        code = "result = [attempt(write, path) for path in (sys.argv[0], sys.prefix + '/new', '/cache/new')]"
        assert run(box, code) == ["EACCES"] * 3
        assert run(box, "import pwd; result = pwd.getpwuid(os.getuid()).pw_name") == "box-slot-0"
        isolation.check_slot_is_emptied_between_owners(box, "/etc/passwd")
        box.account("fake/ann", f"user:{ANN}", FAKE_TOKEN=TOKENS[ANN])
        isolation.check_child_is_kept_out(box, "/data", int(list(processes)[1]))


def test_three_capabilities_are_enough_and_the_container_fails_when_the_spawner_dies(installed, podman):
    with installed("--cap-drop", "ALL", "--cap-add", "CHOWN,SETUID,SETGID") as box:
        enrol(box)
        isolation.check_slot_is_emptied_between_owners(box, "/etc/passwd")
        assert run(box, "result = os.getuid()", BOB) == 20000
        podman("exec", box.id, "sh", "-c", f"kill -9 {run(box, 'result = os.getppid()', BOB)}", check=False)
        assert podman("wait", box.id).stdout.strip() == "1" and box.events("spawner_died")


@pytest.mark.parametrize(
    ("options", "uid"),
    [(["--user", "1234:1234"], 1234), (["--cap-drop", "ALL"], 0), (["--cap-drop", "CHOWN"], 0)],
)
def test_without_the_right_to_change_uid_the_box_says_so_and_still_serves(installed, options, uid):
    with installed(*options) as box:
        enrol(box)
        assert run(box, "result = os.getuid()") == run(box, "result = os.getuid()", BOB) == uid
        assert run(box, "result = attempt(read, f'/proc/{os.getppid()}/environ')") == "EACCES"
        assert run(box, "result = attempt(write, sys.argv[0])") == "EACCES"
        assert box.get("/healthz").json()["isolation"] == "shared_uid"
        assert len(box.events("child_isolation_unavailable")) == 1
        assert len(box.events("install_isolation_unavailable")) == 1


def test_a_mount_that_the_wrapper_cannot_read_is_an_error_and_no_reason_to_stay_root(installed, podman, home):
    (home / "fake").chmod(0o700)
    done = podman("run", "--rm", *installed().run_arguments(), check=False)
    assert done.returncode == 2 and f"uid 10001 cannot reach {home}/fake/provider.yaml" in done.stderr


@pytest.fixture
def shielded(podman, image, home):
    program = providers.write_program(home, Path(trying_child.__file__), "/usr/bin/python3")
    env = {"BOX_DEBUG": "1", "BOX_CHILD_ARGV_OVERRIDE": program}
    env |= {"BOX_CA_FILE": write_ca(home), "BOX_ALLOW_PRIVATE_URLS": "true"}
    directory = attempts.write_provider(home)
    return lambda mode: ContainerBox(podman, image, home, directory, *HOST_NETWORK, BOX_SHIELD=mode, **env)


def trying(box, sub, vendor):
    box.account(f"trying/{sub[:3]}", f"user:{sub}", VENDOR_URL=f"{vendor.url}/api", VENDOR_TOKEN=TOKENS[sub])
    return attempts.Child(partial(box.call, sub=sub))


def test_a_confined_child_gets_no_secret_out_and_reaches_no_listener_off_its_list(shielded):
    with Vendor(attempts.answer) as vendor, Bystander() as bystander, shielded("required") as box:
        ann, bob = (trying(box, sub, vendor) for sub in TOKENS)
        attempts.try_everything(ann, bob, vendor, bystander, TOKENS[ANN])
        assert box.get("/healthz").json()["shield"] == "enforced"


def test_with_the_shield_off_the_same_child_holds_the_token_and_reaches_that_listener(shielded):
    with Vendor(attempts.answer) as vendor, Bystander() as bystander, shielded("off") as box:
        ann = trying(box, ANN, vendor)
        assert ann.placeholder() == TOKENS[ANN]
        ann.do("direct", port=bystander.tcp_port)
        ann.do("datagram", port=bystander.udp_port)
        assert bystander.reached_by() == {"tcp", "udp"}
