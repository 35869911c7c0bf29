"""Podman as a stand-in for Docker: its seccomp profile and capabilities, in a private mount namespace."""

import fcntl
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tools import testbed

PACKAGES = ("podman", "buildah", "crun", "mmdebstrap", "netavark", "slirp4netns", "uidmap", "iproute2")
SECCOMP_PACKAGE = "golang-github-docker-docker-dev"
DOCKER_SECCOMP = "/usr/share/gocode/src/github.com/docker/docker/profiles/seccomp/default.json"
DOCKER_CAPABILITIES = [
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
]
HOME = testbed.ROOT / "podman"
BASE_IMAGE = "localhost/stdio-box-test-base:trixie-node24"
IMAGE = "localhost/stdio-box:test"
CA_BUNDLE = os.environ.get("SSL_CERT_FILE", "/etc/ssl/certs/ca-certificates.crt")
BUILD_SECONDS = 1100

CONTAINERS_CONF = f"""
[containers]
cgroups = "disabled"
netns = "slirp4netns"
default_ulimits = []
default_capabilities = {DOCKER_CAPABILITIES}
seccomp_profile = "{DOCKER_SECCOMP}"
log_driver = "k8s-file"
[engine]
runtime = "crun"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
tmp_dir = "{HOME}/tmp"
"""
STORAGE_CONF = f"""
[storage]
driver = "overlay"
graphroot = "{HOME}/storage"
runroot = "{HOME}/run"
"""
# crun accepts only a pure cgroup2 tree. It gets one, read-only, that only this namespace sees.
HOLD_NAMESPACE = """
unified=$(findmnt -n -t cgroup2 -o TARGET | head -n 1)
mount --bind -o ro "$unified" /sys/fs/cgroup && echo ready && read -r word
"""


@dataclass(frozen=True)
class Podman:
    holder_pid: int

    def argv(self, *arguments):
        env = [f"CONTAINERS_CONF={HOME}/containers.conf", f"CONTAINERS_STORAGE_CONF={HOME}/storage.conf"]
        env += ["BUILDAH_ISOLATION=chroot", "DISABLE_HC_SYSTEMD=true"]
        return self.inside("env", *env, "podman", *map(str, arguments))

    def inside(self, *argv):
        return ["nsenter", "--target", str(self.holder_pid), "--mount", *argv]

    def __call__(self, *arguments, input="", check=True, timeout=300):
        """`podman("run", "--rm", image, …)` gives the finished process, with its output as text."""
        done = subprocess.run(
            self.argv(*arguments), input=input, capture_output=True, text=True, timeout=timeout
        )
        assert not (check and done.returncode), f"podman {arguments[0]}:\n{done.stdout}{done.stderr}"
        return done

    @contextmanager
    def container(self, *arguments):
        """`podman run --detach …`; gives the container's id, and removes it afterwards."""
        name = self("run", "--detach", *arguments).stdout.strip()
        try:
            yield name
        finally:
            self("rm", "--force", "--volumes", "--time", "0", name, check=False)


@contextmanager
def open_podman():
    testbed.apt(*PACKAGES, SECCOMP_PACKAGE, "debian-archive-keyring")
    HOME.mkdir(exist_ok=True)
    hold = ["unshare", "--mount", "--propagation", "private", "sh", "-c", HOLD_NAMESPACE]
    with open(HOME / "lock", "w") as lock:
        # Podman's storage records what is mounted, which is true in one namespace only.
        fcntl.flock(lock, fcntl.LOCK_EX)
        (HOME / "containers.conf").write_text(CONTAINERS_CONF)
        (HOME / "storage.conf").write_text(STORAGE_CONF)
        with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
            assert holder.stdout.readline() == "ready\n", "the image tests need root and a cgroup2 mount"
            podman = Podman(holder.pid)
            try:
                yield podman
            finally:
                podman("rm", "--all", "--force", "--time", "0", check=False)
                podman("image", "prune", "--force", "--filter", "until=24h", check=False)
                podman("volume", "prune", "--force", check=False)


def build_image(podman):
    if podman("image", "exists", BASE_IMAGE, check=False).returncode:
        _import_base(podman)
    podman(
        *("build", "--format", "docker", "--network", "host", "--pull-never", "--layers"),
        *("--secret", f"id=ca,src={CA_BUNDLE}", "--build-arg", f"BASE_IMAGE={BASE_IMAGE}"),
        *("--file", testbed.CHECKOUT / "Containerfile", "--tag", IMAGE, testbed.CHECKOUT),
        timeout=BUILD_SECONDS,
    )
    return IMAGE


def _import_base(podman):
    """What node:24-trixie-slim is, made without an image registry: minimal Debian, and Node in /usr/local."""
    node, archive = testbed.node24().parent, HOME / "base.tar"
    hooks = [f'cp -a {node} "$1/usr/local/node"']
    hooks += [f'ln -s ../node/bin/{name} "$1/usr/local/bin/{name}"' for name in ("node", "npm", "npx")]
    bootstrap = ["mmdebstrap", "--quiet", "--mode=root", "--variant=minbase", "--include=ca-certificates"]
    bootstrap += [f"--customize-hook={hook}" for hook in hooks]
    subprocess.run(podman.inside(*bootstrap, "trixie", str(archive), _debian_mirror()), check=True)
    podman("import", archive, BASE_IMAGE, timeout=BUILD_SECONDS)
    Path(archive).unlink()


def _debian_mirror():
    query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)", "Component: main"]
    mirrors = subprocess.check_output(query, text=True).split()
    return next(mirror for mirror in mirrors if mirror.rstrip("/").endswith("/debian"))
