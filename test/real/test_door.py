"""The real door in front of a box that runs the real time server."""

import json
import subprocess

import psutil
import pytest

from stdiobox.provider.loading import find_provider, load_provider
from support.box import AUDIENCE, BEARER, BIN, IDENTITY_SECRET, Box
from support.real_clients import python_client, typescript_client
from support.real_door import Upstream, real_door

TIME = load_provider(find_provider("time"))
NOW = ("time_get_current_time", {"timezone": "Asia/Kolkata"})
WHO = ("time_creds_whoami", {})


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    env = {"BOX_COMMAND": TIME.server.command}
    with Box(tmp_path_factory.mktemp("box"), provider_dir=TIME.directory, env=env) as running:
        yield running


@pytest.fixture(scope="module")
def door(box, tmp_path_factory):
    """Its policy is the one that the box prints."""
    example = [BIN / "stdio-box", "policy-example", "--namespace", "time", "--provider-dir", TIME.directory]
    upstream = Upstream(AUDIENCE, "time", f"{box.url}/mcp", BEARER, IDENTITY_SECRET)
    with real_door(
        tmp_path_factory.mktemp("door"), upstream, subprocess.check_output(example, text=True)
    ) as running:
        yield running


@pytest.fixture(scope="module")
def keys(door):
    return door.service_account("east", "time_reader"), door.service_account("west", "time_writer")


def children_by_zone(box):
    """The time servers in the process table, each under the zone on its command line."""
    commands = {each.pid: each.cmdline() for each in psutil.Process(box.process.pid).children(recursive=True)}
    return sorted((argv[-1], pid) for pid, argv in commands.items() if "--local-timezone" in argv)


def value(result):
    assert not result.get("isError"), result
    return json.loads(result["content"][0]["text"])


def test_two_service_accounts_reach_two_children_of_the_real_server(box, door, keys):
    box.account("time/east", "user:svc:east", LOCAL_TIMEZONE="Asia/Tokyo")
    box.account("time/west", "role:time_writer", LOCAL_TIMEZONE="America/Lima")
    east, west = keys
    assert children_by_zone(box) == []

    first = python_client(door.url, east, NOW, WHO)
    (tokyo,) = children_by_zone(box)
    second = typescript_client(door.url, west, NOW, WHO)
    lima, still_tokyo = children_by_zone(box)

    assert (tokyo[0], lima[0], still_tokyo) == ("Asia/Tokyo", "America/Lima", tokyo)
    for report, expected in (
        (first, ("svc:east", "time/east", "user")),
        (second, ("svc:west", "time/west", "role")),
    ):
        now, who = map(value, report["results"])
        assert now["datetime"].endswith("+05:30")
        assert (who["sub"], who["profile"], who["tier"], who["sub_type"]) == (*expected, "service")
        assert {"time_get_current_time", "time_convert_time"} <= set(report["tools"])
        assert "time_creds_bind" not in report["tools"]


def test_a_refusal_reaches_the_doors_user_in_words(box, door, keys):
    box.credsctl("unbind", "user:svc:east", check=False)
    (result,) = python_client(door.url, keys[0], NOW, mode="legacy")["results"]
    assert result["isError"]
    assert "There is no Time account for you in this box." in result["content"][0]["text"]
