"""Mixed callers, while children are killed, frozen and evicted, secrets rotate and connections drop.

SOAK_SECONDS sets the length; `make soak` runs ten minutes.
"""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from support import ops
from support.box import Box, refusal, tool_request
from support.waiting import wait_for

SECONDS = float(os.environ.get("SOAK_SECONDS", "20"))
USERS = [f"user{number}" for number in range(6)]
CALLERS = 8
LIMIT = 4
LISTENERS = 2
# The allocator keeps some of what it got at the peak, and spent assertions are remembered for a while.
MEMORY_SLACK_MIB = 16
EXPECTED = {
    "instance_unavailable",
    "instances_exhausted",
    "upstream_timeout",
    "upstream_error",
    "instance_failed",
}


class Soak:
    def __init__(self, box):
        self.box, self.wrapper = box, psutil.Process(box.process.pid)
        self.versions = dict.fromkeys(USERS, 0)
        self.sent, self.outcomes, self.faults = [], Counter(), Counter()
        self.until = 0

    def rotate(self, user):
        self.box.account(f"fake/{user}", FAKE_TOKEN=f"{user}:{self.versions[user] + 1}")
        self.versions[user] += 1

    def call(self, dice):
        # Most calls go to a few accounts, and the rest evict them now and then.
        [user], tag = dice.choices(USERS, [200, 200, 200, 3, 2, 1]), f"{dice.getrandbits(96):x}"
        todo = dice.choices([{}, {"progress": 3}, {"sleep": 0.05}, {"stderr": "x\n" * 500}], [80, 10, 8, 2])[
            0
        ]
        how = {"sub": user, "jti": tag, "exp": int(time.time()) + 5, "meta": {"progressToken": 1}}
        request = tool_request("act", {**todo, "tag": tag}, stateless=dice.random() < 0.5, **how)
        acknowledged = self.versions[user]
        self.sent.append(tag)
        if dice.random() < 0.03:
            self.box.send(*request).close()
            return "dropped"
        result = self.box.request(*request).json()["result"]
        if result.get("isError"):
            time.sleep(0.02)
            return refusal(result)["code"]
        owner, version = result["structuredContent"]["token_reversed"][::-1].split(":")
        assert (result["structuredContent"]["tag"], owner) == (tag, user)
        assert int(version) >= acknowledged
        return "ok"

    def keep_calling(self, seed):
        dice, outcomes = random.Random(seed), Counter()
        while time.monotonic() < self.until:
            outcomes[self.call(dice)] += 1
        return outcomes

    def keep_breaking(self):
        dice = random.Random(0)
        while time.monotonic() < self.until:
            time.sleep(0.5)
            fault = ["rotate", "kill", "rotate", "freeze"][self.faults.total() % 4]
            self.faults[fault] += 1
            if fault == "rotate":
                self.rotate(dice.choice(USERS))
            elif children := self.wrapper.children():
                with suppress(psutil.NoSuchProcess):
                    child = dice.choice(children)
                    child.kill() if fault == "kill" else child.suspend()
                    time.sleep(2.5 if fault == "freeze" else 0)
                    child.resume()

    def run(self, seconds):
        """Then stops every child, by a rotation, and gives what the wrapper holds at rest."""
        self.until = time.monotonic() + seconds
        with ThreadPoolExecutor(CALLERS + 1) as pool:
            breaking = pool.submit(self.keep_breaking)
            self.outcomes += sum(
                pool.map(self.keep_calling, (f"{self.until}{n}" for n in range(CALLERS))), Counter()
            )
            breaking.result()
        for user in USERS:
            self.rotate(user)
        wait_for(lambda: not self.wrapper.children() and len(self.wrapper.net_connections()) == LISTENERS)
        # The store's pool opens connections as it needs them, up to its own bound.
        store_files = [file for file in self.wrapper.open_files() if "box.sqlite3" in file.path]
        return self.wrapper.num_fds() - len(store_files), self.wrapper.memory_info().rss / 2**20


def test_under_load_and_faults_every_call_ends_rightly_is_audited_and_leaves_nothing(tmp_path):
    limits = {"BOX_MAX_INSTANCES": LIMIT, "BOX_CALL_TIMEOUT_SECONDS": 2, "BOX_LOG_LEVEL": "ERROR"}
    box = Box(tmp_path, env=limits | ops.settings())
    for user in USERS:
        box.account(f"fake/{user}", f"user:{user}", FAKE_TOKEN=f"{user}:0")
    with box:
        soak = Soak(box)
        descriptors_before, memory_before = soak.run(SECONDS / 4)
        descriptors, memory = soak.run(SECONDS * 3 / 4)
        soak.faults["evict"] = int(ops.metrics(box)["stdiobox_instance_evictions_total"])
    print(f"\n{dict(soak.outcomes)}\n{dict(soak.faults)}\nRSS {memory_before:.0f} -> {memory:.0f} MiB")
    assert soak.outcomes.keys() - EXPECTED == {"ok", "dropped"}
    assert soak.outcomes["ok"] > soak.outcomes.total() / 4
    assert (+soak.faults).keys() == {"rotate", "kill", "freeze", "evict"}
    assert Counter(row["jti"] for row in box.audit() if row["jti"]) == Counter(soak.sent)
    assert descriptors == descriptors_before
    assert memory < memory_before + MEMORY_SLACK_MIB
    assert (box.process.returncode, box.log()) == (0, "")
