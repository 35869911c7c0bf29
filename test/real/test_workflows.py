import re
import subprocess

from tools import testbed

WORKFLOWS = testbed.CHECKOUT / ".github/workflows"


def actionlint(*files):
    programs = testbed.conda_env("actionlint", "actionlint", "shellcheck") / "bin"
    argv = [programs / "actionlint", "-shellcheck", programs / "shellcheck", *files]
    return subprocess.run(argv, cwd=testbed.CHECKOUT, capture_output=True, text=True, timeout=120)


def test_actionlint_accepts_the_workflows():
    done = actionlint(*(WORKFLOWS / name for name in ("test.yml", "release.yml", "tag.yml")))
    assert done.returncode == 0, done.stdout + done.stderr


def test_actionlint_would_notice_a_wrong_output_and_an_unquoted_variable(tmp_path):
    text = (WORKFLOWS / "release.yml").read_text()
    (broken := tmp_path / "release.yml").write_text(
        text.replace("outputs.base }}", "outputs.bass }}").replace('"$REGISTRY_USER"', "$REGISTRY_USER")
    )
    found = actionlint(broken).stdout
    assert '"bass" is not defined' in found
    assert "SC2086" in found


def test_the_release_finds_the_base_image_in_the_containerfile():
    command = re.search(r"base=\$\((sed .*)\)", (WORKFLOWS / "release.yml").read_text())[1]
    base = subprocess.check_output(command, shell=True, cwd=testbed.CHECKOUT, text=True)
    assert re.fullmatch(r"[a-z0-9./-]+:[\w.-]+(@sha256:[0-9a-f]{64})?\n", base)
