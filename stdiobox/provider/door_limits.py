"""What the Keystone door 0.6.1 leaves out of a box's lists, and why. It says so only in its own log."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stdiobox.provider.catalog import Catalog
from stdiobox.provider.problems import Node
from stdiobox.wire import lossless_json
from stdiobox.wire.extras import PROMPTS

SCHEMA_BYTES = 64 * 1024
SCHEMA_DEPTH = 64
PATTERN_CHARS = 512
LIST_ITEMS = 2000
# The box lists tools of its own beside the provider's.
OWN_TOOLS = 20

_HEADER_KEY = "x-mcp-header"
_HEADER_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
# Under these keywords stand values, not schemas. Under the next stand names.
_VALUES = ("const", "default", "enum", "examples")
_NAMES = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def findings(catalog: Catalog) -> Iterator[str]:
    """`path: message` lines."""
    for name, why in catalog.left_out.items():
        yield f"tools: the box leaves out {name}: {why}"
    if len(catalog.tools) + OWN_TOOLS > LIST_ITEMS:
        yield f"tools: the door lists nothing of a box with over {LIST_ITEMS} tools in all; hide some"
    for tool in catalog.tools.values():
        for fault in dict.fromkeys(_tool_faults(tool.definition)):
            yield f"tools: the door leaves out {tool.name}, whose {fault}"
    taken = {*catalog.tools, *(prompt["name"] for prompt in catalog.extras.prompts)}
    for listing, entries in catalog.extras.lists.items():
        if len(entries) > LIST_ITEMS:
            yield f"{listing.member}: the door takes no list of more than {LIST_ITEMS}"
        for entry in entries if listing is not PROMPTS else ():
            start = f"{listing.member}: the door leaves out {entry[listing.key]!r}"
            if "://" not in entry[listing.key]:
                yield f"{start}, which has no ://"
            elif entry["name"] in taken:
                yield f"{start}, whose name is also a tool's or a prompt's"


def _tool_faults(definition: dict[str, Any]) -> Iterator[str]:
    given = {"properties": {}, **definition["inputSchema"]}
    for what, schema in ("schema", given), ("output schema", definition.get("outputSchema", {})):
        # The door counts what Python's json writes, which is six bytes for a letter that is not ASCII.
        if len(json.dumps(json.loads(lossless_json.dumps(schema)), separators=(",", ":"))) > SCHEMA_BYTES:
            yield f"{what} is over {SCHEMA_BYTES} bytes"
        for depth, node in _nodes(schema):
            if depth > SCHEMA_DEPTH:
                yield f"{what} is nested more than {SCHEMA_DEPTH} deep"
            patterns = [node["pattern"].text, *(name for name, _ in node["patternProperties"].pairs())]
            if any(len(pattern) > PATTERN_CHARS for pattern in patterns):
                yield f"{what} has a pattern of over {PATTERN_CHARS} characters"
    yield from _header_faults(given)


def _nodes(value: object) -> Iterator[tuple[int, Node]]:
    pending = [(0, value)]
    while pending:
        depth, value = pending.pop()
        yield depth, Node(value)
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        pending += [(depth + 1, each) for each in inner]


def _header_faults(root: dict[str, Any]) -> Iterator[str]:
    """MCP has every stateless client drop such a tool."""
    seen: set[str] = set()
    # With each schema: whether nothing but `properties` leads to it.
    pending: list[tuple[Any, bool]] = [(root, True)]
    while pending:
        schema, is_direct = pending.pop()
        if isinstance(schema, list):
            pending += [(each, False) for each in schema]
        if not isinstance(schema, dict):
            continue
        if _HEADER_KEY in schema:
            header = Node(schema)[_HEADER_KEY].text.lower()
            if not is_direct or schema is root or schema.get("type") not in ("string", "integer", "boolean"):
                yield f"{_HEADER_KEY} is not on a plain string, integer or boolean property"
            elif not _HEADER_TOKEN.fullmatch(header) or header in seen:
                yield f"{_HEADER_KEY} is not the name of a header, or is used twice"
            seen.add(header)
        for key, value in schema.items():
            if key in _NAMES and isinstance(value, dict):
                pending += [(each, is_direct and key == "properties") for each in value.values()]
            elif key not in _VALUES and not key.startswith("x-"):
                pending.append((value, False))
