"""Calls a second and memory, beside the other bridges; and what the box adds to a first call."""

import json
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tools.bench import contenders, load
from tools.bench.rounds import SMALL, Work, heading, rates, row

WORKS = (
    SMALL,
    Work("Small calls, a new connection each", as_the_door=True),
    Work("Small calls, 1 caller", callers=1),
    Work("1 MiB results", tool="large", callers=2),
)
FIRST_CALLS = 9
BOX = "stdio-box"
TOKEN = "bench-token-0123456789abcdef"


def compare(home: Path, program: Path) -> None:
    with ExitStack() as stack:
        box = stack.enter_context(contenders.new_box(home, program))
        box.account("fake/shared", "default", FAKE_TOKEN=TOKEN)
        peers = [
            stack.enter_context(contenders.peer(*each)) for each in contenders.peer_commands(program).items()
        ]
        everyone = [contenders.contender(BOX, box), *peers]
        heading("Calls a second", *(each.name for each in everyone), "To the best peer")
        for work in WORKS:
            ours, *theirs = rates(work, everyone).values()
            row(work.title, ours, *theirs, f"{ours / max(theirs):.2f} x")
        ours, *theirs = (each.memory_mib() for each in everyone)
        row("Memory after the run (PSS, MiB)", ours, *theirs, f"{ours / min(theirs):.2f} x")
        health = box.get("/healthz").json()
        print(f"\nThe box ran with isolation {health['isolation']}.")


def first_call(home: Path, program: Path) -> None:
    subjects = [f"user{number}@example.com" for number in range(FIRST_CALLS)]
    alone, through = [], []
    with contenders.new_box(home, program, BOX_MAX_INSTANCES=FIRST_CALLS) as box:
        for number, subject in enumerate(subjects):
            box.account(f"fake/user{number}", f"user:{subject}", FAKE_TOKEN=TOKEN)
        for subject in subjects:
            alone.append(_start_and_call(program))
            requests = contenders.contender(BOX, box, [subject]).requests("echo", 1)
            through += load.run(box.port, requests, 1, 60).latencies
            time.sleep(0.2)
    heading("First call (ms)", "The child alone", "Through the box", "Added")
    own, boxed = median(alone) * 1000, median(through) * 1000
    row(f"Median of {FIRST_CALLS}", own, boxed, boxed - own)


def _start_and_call(program: Path) -> float:
    messages = (
        {"id": 1, "method": "initialize", "params": {"protocolVersion": contenders.VERSION}},
        {"id": 2, "method": "tools/call", "params": {"name": "echo", "arguments": {"text": "a"}}},
    )
    began = time.perf_counter()
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for message in messages:
            process.stdin.write(json.dumps(message).encode() + b"\n")
            process.stdout.read(65536)
        return time.perf_counter() - began
