"""The door takes no event over 1 MiB, and progress turns a reply into events."""

from stdiobox.front.mcp_http import DOOR_EVENT_BYTES
from support.box import Box, refusal, tool_request

LARGE = {"size": DOOR_EVENT_BYTES, "progress": 1}


def messages(home, **descriptor):
    with Box(home, **descriptor) as box:
        box.account("fake/shared", "default", FAKE_TOKEN="unused-token")
        return box.request(*tool_request("act", LARGE, meta={"progressToken": 1})).messages()


def test_a_large_result_after_progress_is_a_refusal_that_says_that_the_call_ran(tmp_path):
    _progress, answer = messages(tmp_path)
    told = refusal(answer["result"])
    assert told["code"] == "result_too_large"
    assert "The call ran" in told["message"] and "1 MiB" in told["message"]


def test_a_provider_without_progress_delivers_it(tmp_path):
    (answer,) = messages(tmp_path, box_yaml={"schema_version": 1, "progress": False})
    assert len(answer["result"]["content"][0]["text"]) == DOOR_EVENT_BYTES
