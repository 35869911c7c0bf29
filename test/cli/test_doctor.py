import json

from stdiobox.provider import shipped
from support import commands
from support.box import Box


def doctor(box, **changes):
    argv = [box.bin / "stdio-box", "doctor", "--json"]
    done = commands.run(argv, env=box.env | changes)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    assert all(each["cure"] for each in report["findings"] if each["verdict"] != "ok")
    return report["findings"]


def failed(findings):
    return [(each["check"], each["message"]) for each in findings if each["verdict"] == "fail"]


def test_a_sound_box_passes_every_check_and_another_key_fails_one(tmp_path):
    box = Box(tmp_path)
    box.account("fake/a", FAKE_TOKEN="a-token")
    findings = doctor(box)
    assert {each["check"] for each in findings} == {
        "settings",
        "provider",
        "cache",
        "isolation",
        "shield",
        "store",
        "key",
    }
    assert failed(findings) == []
    assert [check for check, _ in failed(doctor(box, BOX_STORE_KEY="other" * 8))] == ["key"]


def test_each_fault_is_found_by_its_own_check(tmp_path):
    box = Box(tmp_path)
    assert failed(doctor(box, BOX_PORT="0")) == [("settings", "BOX_PORT must be an integer from 1 to 65535")]
    (tmp_path / "ca.pem").write_text("no certificate")
    for name, value in (("BOX_CA_FILE", str(tmp_path / "ca.pem")), ("BOX_RUN_DIR", "/tmp")):
        [(check, message)] = failed(doctor(box, **{name: value}))
        assert (check, name in message) == ("settings", True)
    assert failed(doctor(box, BOX_PROVIDER="other"))[0][0] == "provider"
    assert {check for check, _ in failed(doctor(box, BOX_SHIELD="required"))} == {"shield"}
    assert not (tmp_path / "data").exists()
    unlocked = Box(
        tmp_path, provider_dir=shipped.PROVIDERS / "time", env={"BOX_COMMAND": "uvx mcp-server-time==0.1"}
    )
    [(check, message)] = failed(doctor(unlocked))
    assert (check, message.partition(":")[0]) == ("cache", "box_command_not_locked")
