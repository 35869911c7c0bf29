"""`tools.snapshot.json`: a server's tool list as it was reviewed, and how a live list differs from it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stdiobox import stamps
from stdiobox.provider import textfile
from stdiobox.provider.descriptor import Provider, RemoteServer, StdioServer
from stdiobox.provider.loading import ProviderError
from stdiobox.provider.problems import Node
from stdiobox.wire import lossless_json

FILE = "tools.snapshot.json"
COMMAND = "stdio-box snapshot-tools"
MAX_BYTES = 16 * 1024 * 1024

Definition = dict[str, Any]


@dataclass(frozen=True)
class Drift:
    """The child's names of the tools that differ. It is falsy when none does."""

    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)


def origin(provider: Provider) -> dict[str, str]:
    """The snapshot's `server`: what the list was taken from."""
    server = provider.server
    if isinstance(server, StdioServer):
        return {"command": server.command}
    if isinstance(server, RemoteServer):
        return {"url": server.url}
    return {"program": server.program}


def document(provider: Provider, tools: Iterable[Definition]) -> dict[str, Any]:
    return {"schema_version": 1, "server": origin(provider), "taken_at": stamps.now(), "tools": list(tools)}


def render(doc: Mapping[str, Any]) -> str:
    return lossless_json.dumps(doc, sort_keys=True, indent=2).decode() + "\n"


def sha256(doc: Mapping[str, Any]) -> str:
    # keystonectl recomputes this with Python's json, so numbers are spelled as that module spells them.
    timeless = json.loads(
        lossless_json.dumps({key: value for key, value in doc.items() if key != "taken_at"})
    )
    compact = json.dumps(timeless, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(compact.encode()).hexdigest()


def drift(expected_tools: Iterable[Definition], live_tools: Iterable[Definition]) -> Drift:
    """The order of tools and of keys makes no difference."""
    expected, live = by_name(expected_tools), by_name(live_tools)
    return Drift(
        added=tuple(sorted(live.keys() - expected.keys())),
        removed=tuple(sorted(expected.keys() - live.keys())),
        changed=tuple(sorted(name for name in expected.keys() & live.keys() if expected[name] != live[name])),
    )


def by_name(tools: Iterable[Definition]) -> dict[str, Definition]:
    return {tool["name"]: tool for tool in tools}


def read(path: Path) -> dict[str, Any]:
    """Raises ProviderError unless the file has the shape of a snapshot."""
    return read_checked(path, _faults, COMMAND)


def read_checked(path: Path, faults_of: Callable[[Node], Iterable[str]], command: str) -> dict[str, Any]:
    """Either snapshot file. `command` is the one that writes it."""
    try:
        doc = lossless_json.loads(textfile.read_text(path, MAX_BYTES))
    except textfile.UnreadableFile as error:
        faults = [str(error)]
    except ValueError as error:
        faults = [f"is not valid JSON ({error})"]
    else:
        known = Node(doc)["schema_version"].value == 1
        faults = list(faults_of(Node(doc))) if known else ["schema_version must be 1"]
    if faults:
        raise ProviderError([f"{path.name}: {fault}; write it with {command}" for fault in faults])
    return dict(doc)


def check_origin(provider: Provider, doc: Mapping[str, Any], file: str, command: str) -> None:
    """Raises ProviderError for a snapshot of another server, or of another release."""
    for key, wanted in origin(provider).items():
        if (found := Node(doc)["server"][key].value) != wanted:
            fault = f"server.{key} is {found!r}, but provider.yaml has {wanted!r}"
            raise ProviderError([f"{file}: {fault}; write it again with {command}"])


def _faults(doc: Node) -> list[str]:
    if not isinstance(doc["tools"].value, list) or not isinstance(doc["server"].value, dict):
        return ["must have the object server and the list tools"]
    return [f"{tool.path} has no name" for tool in doc["tools"].each() if not tool["name"].text]
