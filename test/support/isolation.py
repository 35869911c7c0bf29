"""What must hold between the children of a launched box, on this machine and in the image alike."""

from pathlib import Path

from support import probe_child, providers
from support.waiting import wait_for

ANN, BOB = "ann@example.com", "bob@example.com"
TOKENS = {ANN: "token-of-ann", BOB: "token-of-bob"}
CA_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "HTTPLIB2_CA_CERTS"),
    *("AWS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
)

LITTER = """
import subprocess, tempfile
stray = subprocess.Popen(["sleep", "600"], start_new_session=True, env={}, cwd="/")
paths = [tempfile.mkdtemp(dir=top, prefix="litter-") for top in ("/tmp", "/dev/shm", os.environ["HOME"])]
for path in paths:
    os.makedirs(path + "/a/b")
    write(path + "/a/b/token", os.environ["FAKE_TOKEN"])
    os.chmod(path + "/a", 0)
os.symlink(keep, link := paths[0] + "-link")
result = {"uid": os.getuid(), "stray": stray.pid, "paths": [*paths, link]}
"""
LOOK = """
result = {
    "uid": os.getuid(),
    "stray": os.path.exists(f"/proc/{stray}"),
    "paths": [path for path in paths if os.path.lexists(path)],
    "home": os.listdir(os.environ["HOME"]),
    "kept": os.path.exists(keep),
}
"""
SELF = """
import resource
result = {
    "pid": os.getpid(), "ids": [*os.getresuid(), *os.getresgid()], "groups": os.getgroups(),
    "env": dict(os.environ), "cwd": os.getcwd(), "mode": os.stat(".").st_mode & 0o7777,
    "fds": [fd for fd in range(1024) if attempt(os.fstat, fd) == "allowed"],
    "limits": [resource.getrlimit(each) for each in (resource.RLIMIT_NPROC, resource.RLIMIT_CORE)],
    "status": dict(line.split(":\\t", 1) for line in read("/proc/self/status").decode().splitlines()),
    "stderr": attempt(write, "/dev/stderr"),
}
"""
PRY = """
result = {
    "own environment": attempt(read, "/proc/self/environ"),
    "own home": attempt(write, "file"),
    "store": attempt(read, data + "/box.sqlite3"),
    "wrapper's environment": attempt(read, f"/proc/{wrapper}/environ"),
    "spawner's environment": attempt(read, f"/proc/{os.getppid()}/environ"),
    "neighbour's environment": attempt(read, f"/proc/{neighbour['pid']}/environ"),
    "neighbour's home": attempt(os.listdir, neighbour["cwd"]),
    "run directory": attempt(write, os.path.dirname(os.getcwd()) + "/file"),
    "signal to the neighbour": attempt(os.kill, neighbour["pid"], 0),
    "signal to the wrapper": attempt(os.kill, wrapper, 0),
}
"""


def write_probe(home, **changes):
    """The provider's directory and the program, both readable by every uid."""
    directory = providers.write_provider(home, tools=probe_child.TOOLS, **changes)
    return directory, providers.write_program(home, Path(probe_child.__file__), "/usr/bin/python3")


def enrol(box):
    for name, sub in (("ann", ANN), ("bob", BOB)):
        box.account(f"fake/{name}", f"user:{sub}", FAKE_TOKEN=TOKENS[sub])


def run(box, code, sub=ANN, **names):
    return box.value("run", {"code": code, **names}, sub=sub)["result"]


def check_child_is_bare(box, run_dir):
    """Returns the child's uid."""
    child = run(box, SELF)
    uid, home = child["ids"][0], child["cwd"]
    assert child["ids"] == [uid] * 6 and child["groups"] == []
    assert (Path(home).parent, child["mode"]) == (Path(run_dir), 0o700)
    assert (child["fds"], child["stderr"]) == ([0, 1, 2], "allowed")
    assert child["limits"] == [[512, 512], [0, 0]]
    assert int(child["status"]["CapPrm"], 16) == 0 and child["status"]["NoNewPrivs"] == "1"
    assert child["env"].pop("PATH").endswith(":/usr/local/bin:/usr/bin:/bin")
    user = f"box-slot-{uid - 20000}"
    own = {"HOME": home, "TMPDIR": home, "LANG": "C.UTF-8", "USER": user, "LOGNAME": user}
    trust = CA_VARIABLES if "BOX_CA_FILE" in box.env else ()
    rest = {name: value for name, value in child["env"].items() if name not in trust}
    assert rest == own | {"FAKE_TOKEN": "***"}, rest
    assert box.get("/healthz").json()["isolation"] == "per_slot_uid"
    return uid


def check_child_is_kept_out(box, data_dir, wrapper_pid):
    neighbour = run(box, SELF, BOB)
    tried = run(box, PRY, data=str(data_dir), wrapper=wrapper_pid, neighbour=neighbour)
    assert (tried.pop("own environment"), tried.pop("own home")) == ("allowed", "allowed")
    assert set(tried.values()) == {"EACCES", "EPERM"}, tried


def check_slot_is_emptied_between_owners(box, keep):
    """Ann must be the first caller. `keep` is a file that her child links to."""
    litter = run(box, LITTER, keep=keep)
    before = run(box, LOOK, **litter, keep=keep)
    assert before["stray"] and before["paths"] == litter["paths"] and before["home"]
    box.credsctl("unbind", f"user:{ANN}")
    box.credsctl("profile", "delete", "fake/ann")
    wait_for(lambda: box.events("instance_stopped"))
    after = run(box, LOOK, BOB, **litter, keep=keep)
    assert after == {"uid": litter["uid"], "stray": False, "paths": [], "home": [], "kept": True}, after
