"""What a build offers to other programs. `python -m tools.interface` records the last release's."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from support import ops
from support.box import Box
from tools import testbed

FIXTURE = testbed.CHECKOUT / "test/upgrade/interface.json"
PROGRAMS = ("stdio-box", "credsctl", "holderctl", "tool-mcp-bridge", "mcp-http-bridge")
_ASK = "import stdiobox.settings as s; print(s.__file__, *s.KNOWN_NAMES)"
_CODE = re.compile(r'(?:Refusal|Failure|Blocked|Denial|_conflict|refused)\(\s*(?:\d+,\s*)?"([a-z_]+)"')


def describe(bin: Path) -> dict[str, list[str]]:
    settings_file, *settings = _output(bin / "python", "-I", "-c", _ASK).split()
    source = "".join(path.read_text() for path in Path(settings_file).parent.rglob("*.py"))
    with tempfile.TemporaryDirectory() as home, Box(home, bin=bin, env=ops.settings()) as box:
        tools = box.request({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).json()["result"]["tools"]
        metrics = re.findall(r"^# TYPE (stdiobox_.*)", ops.get(box, "/metrics").text, re.MULTILINE)
    found = {
        "commands": [line for program in PROGRAMS for line in _commands(bin, [program])],
        "settings": settings,
        "tools": [line for tool in tools if tool["name"].startswith("creds_") for line in _arguments(tool)],
        "codes": _CODE.findall(source),
        "metrics": metrics,
    }
    return {name: sorted(set(lines)) for name, lines in found.items()}


def _commands(bin: Path, words: list[str]) -> Iterator[str]:
    """The command, the same with each of its flags, and so for each command below it."""
    text = _output(bin / words[0], *words[1:], "--help")
    yield " ".join(words)
    yield from (" ".join([*words, flag]) for flag in re.findall(r"^  (--[\w-]+)", text, re.MULTILINE))
    listed = re.search(r"^  COMMAND\n((?: {4,}.*\n)+)", text, re.MULTILINE)
    for name in re.findall(r"^ {4}([a-z][\w-]*)", listed[1] if listed else "", re.MULTILINE):
        yield from _commands(bin, [*words, name])


def _arguments(tool: dict) -> Iterator[str]:
    schema = tool["inputSchema"]
    yield f"{tool['name']} requires [{' '.join(schema.get('required', ()))}]"
    yield from (f"{tool['name']} {name}: {each['type']}" for name, each in schema["properties"].items())


def _output(*argv: object) -> str:
    return subprocess.run(
        list(map(str, argv)), capture_output=True, text=True, check=True, timeout=120
    ).stdout


if __name__ == "__main__":
    FIXTURE.write_text(json.dumps(describe(testbed.released_box()), indent=1) + "\n")
    print(f"wrote {FIXTURE}", file=sys.stderr)
