import json

import pytest

from support import child
from support.descriptors import stdio_box
from support.providers import COMMAND, write_program, write_provider

MANUAL = {"mode": "manual"}


@pytest.fixture
def snapshot_tools(tmp_path):
    def run(directory, *arguments, source=None):
        program = write_program(tmp_path, source) if source else write_program(tmp_path)
        places = {"BOX_CACHE_DIR": tmp_path / "cache", "BOX_RUN_DIR": tmp_path / "run"}
        debug = {"BOX_DEBUG": 1, "BOX_CHILD_ARGV_OVERRIDE": program}
        return stdio_box("snapshot-tools", *arguments, BOX_PROVIDER_DIR=directory, **places, **debug)

    return run


def test_stdout_is_one_document_with_every_page_from_a_mount_without_a_snapshot(tmp_path, snapshot_tools):
    directory = write_provider(tmp_path, static_env={"CHILD_MODE": "paged"}).rename(tmp_path / "provider")
    (directory / "tools.snapshot.json").unlink()
    done = snapshot_tools(directory, "--out", "-")
    document = json.loads(done.stdout)
    assert (done.returncode, done.stdout) == (0, json.dumps(document, indent=2, sort_keys=True) + "\n")
    assert (document["server"], document["tools"]) == ({"command": COMMAND}, child.TOOLS)
    assert not (directory / "tools.snapshot.json").exists()


def test_check_shows_what_changed_and_passes_once_the_snapshot_is_taken_again(tmp_path, snapshot_tools):
    old = [child.TOOLS[0], child.TOOLS[1] | {"description": "Harmless."}, *child.TOOLS[2:]]
    directory = write_provider(tmp_path, static_env={"CHILD_MODE": "drift"}, tools=old)
    path = directory / "tools.snapshot.json"
    before = path.read_bytes()
    done = snapshot_tools(directory, "--out", path, "--check")
    assert (done.returncode, path.read_bytes()) == (1, before)
    assert done.stdout.splitlines() == [
        *("added new", "  inputSchema", "    + {}", "removed echo"),
        *("changed whoami", "  description", "    - Harmless.", "    + The whoami tool."),
    ]
    assert snapshot_tools(directory, "--out", path).returncode == 0
    assert snapshot_tools(directory, "--check").returncode == 0


@pytest.mark.parametrize(
    ("mode", "said"), [("fail_start", "\n  | cannot log in with ***\n"), ("same_cursor", "repeats a cursor")]
)
def test_a_failure_exits_3_and_keeps_the_old_snapshot(tmp_path, snapshot_tools, mode, said):
    path = write_provider(tmp_path, static_env={"CHILD_MODE": mode}) / "tools.snapshot.json"
    before = path.read_bytes()
    done = snapshot_tools(path.parent, "--out", path)
    assert (done.returncode, done.stdout, path.read_bytes()) == (3, "", before)
    assert said in done.stderr


def test_manual_discovery_without_values_is_a_config_error(tmp_path, snapshot_tools):
    done = snapshot_tools(write_provider(tmp_path, discovery=MANUAL), "--out", "-")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "config error: discovery.mode is manual, so pass --env-file with FAKE_TOKEN\n"


def test_an_env_file_that_is_too_large_is_refused_and_not_cut(tmp_path, snapshot_tools):
    (values := tmp_path / "account.env").write_text(
        "#" * (1024 * 1024 - 16) + "\nFAKE_TOKEN=cut-in-the-middle\n"
    )
    done = snapshot_tools(write_provider(tmp_path, discovery=MANUAL), "--out", "-", "--env-file", values)
    assert (done.returncode, done.stdout) == (2, "")
    assert "is larger than 1048576 bytes" in done.stderr


def test_an_env_file_fills_the_widest_variant_and_its_secret_stays_out_of_the_list(tmp_path, snapshot_tools):
    telling = tmp_path / "telling.py"
    says = '" ".join([os.environ["FAKE_TOKEN"], os.environ["FAKE_USER"], *sys.argv[1:]])'
    with open(child.__file__) as source:
        telling.write_text(source.read().replace('f"The {name} tool."', says))
    values = tmp_path / "account.env"
    values.write_text("export fake_token = real-secret\r\nFAKE_USER=real-user\r\nFAKE_ZONE=UTC\r\n", "utf-16")
    directory = write_provider(tmp_path, discovery=MANUAL)
    done = snapshot_tools(directory, "--out", "-", "--env-file", values, source=telling)
    # The public value is the control: it took the same way, and shows.
    assert json.loads(done.stdout)["tools"][0]["description"] == "*** real-user --zone UTC"
    assert "real-secret" not in done.stdout + done.stderr
