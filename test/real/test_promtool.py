import subprocess

from support import ops
from support.box import Box
from tools import testbed


def check(text):
    return subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)


def test_promtool_accepts_the_metrics(tmp_path):
    testbed.apt("prometheus")
    with Box(tmp_path, env=ops.settings()) as box:
        box.refusal("whoami")
        text = ops.get(box, "/metrics").text
    assert "stdiobox_calls_total{" in text
    assert check(text).returncode == 0, check(text).stderr
    assert check(text + "not a metric\n").returncode != 0
