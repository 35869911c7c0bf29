"""A real disk that fills up or is read-only: a small tmpfs, in a mount namespace of the test's own."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from support.box import BIN, Box, sign
from support.waiting import wait_for


class Disk:
    """`bin` holds the box's programs as they run inside the namespace; `outside` is our way to the disk."""

    def __init__(self, keeper, home):
        self._enter = ["nsenter", f"--mount=/proc/{keeper.pid}/ns/mnt"]
        self.path, self.bin = home / "data", home / "bin"
        self.outside = Path(f"/proc/{keeper.pid}/root{self.path}")
        self.bin.mkdir()
        self.path.mkdir()
        for name in ("stdio-box", "credsctl"):
            (self.bin / name).write_text(f'#!/bin/sh\nexec {" ".join(self._enter)} "{BIN / name}" "$@"\n')
            (self.bin / name).chmod(0o755)

    def mount(self, options):
        subprocess.run([*self._enter, "mount", "-t", "tmpfs", "-o", options, "tmpfs", self.path], check=True)

    def fill(self):
        with suppress(OSError), (self.outside / "filler").open("wb", buffering=0) as filler:
            for _ in range(4096):
                filler.write(bytes(4096))
        assert os.statvfs(self.outside).f_bavail == 0


@pytest.fixture
def disk(tmp_path):
    argv = ["unshare", "--mount", "sh", "-c", "echo ready; read _"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        assert keeper.stdout.readline() == b"ready\n"
        disk = Disk(keeper, tmp_path)
        disk.mount("size=8m")
        yield disk


def test_a_full_disk_refuses_changes_loses_nothing_and_recovers(disk, tmp_path):
    with Box(tmp_path, bin=disk.bin) as box:
        box.account("fake/shared", "default", FAKE_TOKEN="token-one")
        disk.fill()

        results = {
            f"user:u{number}": box.call(
                "creds_bind", {"subject": f"user:u{number}", "profile": "fake/shared"}
            )
            for number in range(20)
        }
        acknowledged = {subject for subject, result in results.items() if not result.get("isError")}
        refused = box.refusal("creds_unbind", {"subject": "default"})
        assert (
            refused["code"] == "not_available" and "full" in refused["message"] and "room" in refused["hint"]
        )
        answer = box.credsctl("unbind", "default", check=False)
        assert (answer["code"], answer["error"]["id"]) == (5, "store_unavailable")

        spent = sign("whoami")
        assert box.value("whoami", token=spent)
        wait_for(lambda: box.events("audit_write_failed"))
        (disk.outside / "filler").unlink()
        wait_for(lambda: box.events("audit_write_recovered"))
        box.value("creds_bind", {"subject": "user:later", "profile": "fake/shared"})

    with box:
        assert box.refusal("whoami", token=spent)["code"] == "identity_rejected"
    assert {each["subject"] for each in box.credsctl("bindings")["user"]} == acknowledged | {"user:later"}
    assert sum(row["jti"] is not None for row in box.audit() if row["code"] != "identity_rejected") == 23


@pytest.mark.parametrize("fault", ["read-only", "full"])
def test_a_box_that_cannot_use_its_disk_at_the_start_says_so_and_starts_later(disk, tmp_path, fault):
    box = Box(tmp_path, bin=disk.bin)
    box.account("fake/shared", "default", FAKE_TOKEN="token-one")
    disk.fill() if fault == "full" else disk.mount("remount,ro")

    started = subprocess.run(
        [disk.bin / "stdio-box", "serve"], env=box.env, capture_output=True, text=True, timeout=60
    )
    assert started.returncode == 1 and "Traceback" not in started.stderr
    assert str(disk.path) in started.stderr and fault in started.stderr
    assert box.credsctl("unbind", "default", check=False)["code"] == 5

    (disk.outside / "filler").unlink() if fault == "full" else disk.mount("remount,rw")
    with box:
        assert box.value("whoami")["token_reversed"] == "token-one"[::-1]
