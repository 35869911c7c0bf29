import subprocess

import httpx

from support.box import Box
from support.waiting import free_port
from tools import testbed


def check(text):
    return subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)


def test_promtool_accepts_the_metrics(tmp_path):
    testbed.apt("prometheus")
    port, token = free_port(), "t" * 32
    with Box(tmp_path, env={"BOX_OPS_PORT": port, "BOX_OPS_TOKEN": token}) as box:
        box.refusal("whoami")
        url, headers = f"http://127.0.0.1:{port}/metrics", {"Authorization": f"Bearer {token}"}
        text = httpx.get(url, headers=headers, trust_env=False, timeout=60).text
    assert "stdiobox_calls_total{" in text
    assert check(text).returncode == 0, check(text).stderr
    assert check(text + "not a metric\n").returncode != 0
