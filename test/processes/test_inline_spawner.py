import json
import os
import signal

import psutil
import pytest
import trio

from stdiobox.processes import children
from stdiobox.processes.children import ChildLaunch, Slot
from stdiobox.processes.root.forking import OWN_VARIABLES
from stdiobox.processes.root.run_dir import RunDir
from stdiobox.refusals import Refusal
from stdiobox.settings import ConfigError
from support.waiting import alive

STUBBORN = "import signal, time; signal.signal(15, signal.SIG_IGN); print(1, flush=True); time.sleep(600)"
DEAF = "import time; print(1, flush=True); time.sleep(600)"
POLITE = "import sys; print(1, flush=True); sys.stdin.read()"


def launch(code, *arguments, **env):
    return ChildLaunch("fake", (code, *arguments), env)


async def first_line(child):
    line = b""
    while not line.endswith(b"\n"):
        line += (data := await child.stdout.receive_some())
        assert data, await child.stderr.receive_some()
    return json.loads(line)


async def test_a_child_gets_its_own_values_and_nothing_of_ours(open_inline, tmp_path, monkeypatch):
    monkeypatch.setenv("BOX_STORE_KEY", "planted")
    code = """if True:
        import json, os, resource, sys
        fds = sorted(os.listdir("/proc/self/fd"))[:-1]
        print(json.dumps([dict(os.environ), sys.argv[1:], os.getcwd(), fds, resource.getrlimit(4)]))
    """
    async with (
        open_inline(
            BOX_COMMAND="uvx fake-server==1.0.0 --flag '${X} y'", BOX_CHILD_ARGV_OVERRIDE="echo"
        ) as echo,
        echo.child(Slot(0), launch("--zone")) as child,
    ):
        assert await child.stdout.receive_some() == b"--flag ${X} y --zone\n"
    async with open_inline() as spawner, spawner.child(Slot(7), launch(code, "é", TOKEN="a b")) as child:
        env, arguments, cwd, fds, core_limit = await first_line(child)
    assert env.keys() == {*OWN_VARIABLES, "TOKEN"} and env["TOKEN"] == "a b"
    assert env["HOME"] == cwd == str(tmp_path / "run/slot-7")
    assert (arguments, fds, core_limit) == (["é"], ["0", "1", "2"], [0, 0])


@pytest.mark.parametrize(
    ("code", "eof_grace", "status"),
    [(POLITE, 60, 0), (DEAF, 0.05, -signal.SIGTERM), (STUBBORN, 0.05, -signal.SIGKILL)],
)
async def test_the_ladder_goes_only_as_far_as_it_must(open_inline, monkeypatch, code, eof_grace, status):
    monkeypatch.setattr(children, "EOF_GRACE_SECONDS", eof_grace)
    monkeypatch.setattr(children, "TERM_GRACE_SECONDS", 0.2 if code == STUBBORN else 60)
    async with open_inline() as spawner, spawner.child(Slot(0), launch(code)) as child:
        await first_line(child)
    assert await child.wait() == status and not psutil.pid_exists(child.pid)


@pytest.mark.parametrize(("hurry_at", "seconds"), [(None, 7), (0.5, 2.5), (3, 4)])
async def test_hurry_shortens_a_stop_that_is_under_way(autojump_clock, hurry_at, seconds):
    class Immortal:
        pid = uid = 0
        fds = [os.open(os.devnull, os.O_RDWR) for _ in range(3)]  # noqa: RUF012
        wait = staticmethod(trio.sleep_forever)
        terminate = staticmethod(trio.lowlevel.checkpoint)

        async def clear(self):
            return True

    async def hurry():
        if hurry_at:
            await trio.sleep(hurry_at)
            ladder.hurry()

    ladder = children.StopSequence()
    async with trio.open_nursery() as nursery, ladder.own(Immortal(), Slot(0), launch("")):
        nursery.start_soon(hurry)
    assert trio.current_time() == seconds


async def test_an_exit_is_seen_behind_a_grandchild_and_the_slot_is_emptied(open_inline, tmp_path):
    code = """if True:
        import subprocess
        open("file", "w").close()
        sleep = ["sleep", "600"]
        print([subprocess.Popen(sleep, env={}).pid, subprocess.Popen(sleep, start_new_session=True).pid])
        raise SystemExit(3)
    """
    async with open_inline() as spawner:
        async with spawner.child(slot := Slot(0), launch(code)) as child:
            strays = await first_line(child)
            assert await child.wait() == 3 and all(map(alive, strays))
        assert not (tmp_path / "run/slot-0").exists() and not slot.quarantined
    with trio.fail_after(30):
        while any(map(alive, strays)):
            await trio.sleep(0.01)


async def test_a_cancelled_owner_leaves_no_process_and_no_descriptor(open_inline):
    async with open_inline() as spawner:
        before = psutil.Process().num_fds()
        with trio.CancelScope() as scope:
            async with spawner.child(Slot(0), launch(POLITE)) as child:
                scope.cancel()
                await child.wait()
        assert not psutil.pid_exists(child.pid) and psutil.Process().num_fds() <= before


async def test_a_slot_that_cannot_be_emptied_is_quarantined(open_inline, monkeypatch):
    async with open_inline() as spawner, spawner.child(slot := Slot(0), launch(POLITE)):
        monkeypatch.setattr(RunDir, "vacate", lambda *_: False)
    assert slot.quarantined


@pytest.mark.parametrize(
    ("settings", "env", "words"),
    [
        ({"BOX_CHILD_ARGV_OVERRIDE": "/no/such/program"}, {}, "/no/such/program: No such file"),
        ({}, {"TOKEN": "secret\0value"}, "a character that no program can be given"),
        ({}, {"LD_PRELOAD": "secret.so"}, "LD_PRELOAD steers the runtime"),
        ({"static_env": {"NODE_OPTIONS": "--trace"}}, {"NODE_OPTIONS": "secret"}, "NODE_OPTIONS steers"),
    ],
)
async def test_a_start_that_fails_says_why_and_leaks_nothing(open_inline, settings, env, words):
    async with open_inline(**settings) as spawner:
        before = psutil.Process().num_fds()
        with pytest.raises(Refusal, match=words) as caught:
            async with spawner.child(Slot(0), launch("", **env)):
                pass
        assert "secret" not in caught.value.message and psutil.Process().num_fds() <= before


async def test_the_descriptor_itself_may_steer_the_runtime(open_inline):
    code = "import os; print(len(os.environ['NODE_OPTIONS']))"
    async with (
        open_inline(static_env={"NODE_OPTIONS": "--trace"}) as spawner,
        spawner.child(Slot(0), launch(code, NODE_OPTIONS="--trace")) as child,
    ):
        assert await first_line(child) == len("--trace")


async def test_a_directory_of_the_whole_machine_is_no_run_directory(open_inline, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ConfigError, match="BOX_RUN_DIR must name a directory of the box's own"):
        async with open_inline(BOX_RUN_DIR=str(tmp_path)):
            pass
