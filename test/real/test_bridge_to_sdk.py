"""The HTTP bridge in front of servers on the official Python SDK."""

from contextlib import contextmanager
from functools import partial

from bridges.test_http_bridge import bridge_to

from support.box import ENVELOPE
from support.daemons import daemon, listens
from support.real_clients import PROGRAMS, mcp_python
from support.waiting import free_port


@contextmanager
def bridged(home, transport):
    port = free_port()
    argv = [mcp_python(), PROGRAMS / "plain_remote_server.py", str(port), transport]
    with daemon(argv, home / "log", partial(listens, port)), bridge_to(f"http://127.0.0.1:{port}") as bridge:
        yield bridge


def test_the_first_call_of_a_tool_with_a_mirrored_argument_works(tmp_path):
    with bridged(tmp_path, "streamable") as bridge:
        answer = bridge.ask(name="find", arguments={"region": "eu"}, _meta=ENVELOPE)
    assert answer["result"]["content"][0]["text"] == "found in eu"


def test_the_transport_of_2024_is_named(tmp_path):
    with bridged(tmp_path, "sse") as bridge:
        assert "HTTP+SSE transport of 2024-11-05" in bridge.ask("initialize")["error"]["message"]
