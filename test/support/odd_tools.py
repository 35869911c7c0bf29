"""Definitions of tools, prompts and resources as real servers get them wrong, by name."""

import json
from functools import reduce

from support.providers import COMMAND


def taking(**properties):
    return {"inputSchema": {"type": "object", "properties": properties}}


MENDED = {
    "no_schema": {},
    "empty_schema": {"inputSchema": {}},
    "null_schema": {"inputSchema": None, "description": None, "annotations": None, "outputSchema": None},
    "untyped": {"inputSchema": {"properties": {"a": {"type": "string"}}, "required": ["a"]}},
    "nullable": {"inputSchema": {"type": ["object", "null"], "properties": None, "required": None}},
    "php_lists": {"inputSchema": {"type": "object", "properties": []}, "annotations": []},
    "any_property": taking(a=True, b=False),
    "odd_hints": {**taking(), "annotations": {"readOnlyHint": "yes", "title": None}, "icons": [{}]},
    "array_output": {**taking(), "outputSchema": {"type": "array"}},
    "header_as_data": taking(a={"type": "object", "default": {"x-mcp-header": 1}}),
}
UNSERVABLE = {"takes_array": {"inputSchema": {"type": "array"}}, "text_schema": {"inputSchema": "{}"}}
DROPPED_BY_THE_DOOR = {
    "large_input": taking(a={"description": "я" * 11_000}),
    "large_output": {**taking(), "outputSchema": {"type": "object", "description": "x" * 66_000}},
    "deep": taking(a=reduce(lambda inner, _: {"items": inner}, range(63), {})),
    "long_pattern": taking(a={"pattern": "a" * 513}),
    "long_key_pattern": taking(a={"patternProperties": {"a" * 513: {}}}),
    "header_on_number": taking(a={"type": "number", "x-mcp-header": "A"}),
    "header_with_space": taking(a={"type": "string", "x-mcp-header": "A B"}),
    "header_in_items": taking(a={"items": {"type": "string", "x-mcp-header": "A"}}),
    "type_as_schema": taking(a={"anyOf": [{"type": {"type": "string"}}]}),
}

HINTS = {"audience": ["user"], "priority": 0.5, "lastModified": "2026-01-02T03:04:05Z"}
PROMPTS = {
    "sound-prompt": {"arguments": [{"name": "a", "required": True}]},
    "null_prompt": {"description": None, "arguments": None, "icons": None, "_meta": None},
    "odd_arguments": {"arguments": [{"name": "a", "description": None, "required": "yes"}, {}, "b"]},
}
# To grant one of these would be to grant a tool.
PROMPTS_LIKE_TOOLS = {"admin_wipe": {}, "creds_bind": {}}
RESOURCES = {
    "Notes: [draft] *": {"uri": "odd://notes/a b", "size": 3, "annotations": HINTS},
    "null_resource": {"uri": "odd://null", "mimeType": None, "size": None, "annotations": None},
    "bad_annotations": {"uri": "odd://hints", "annotations": {"priority": 7, "lastModified": "2026-01-02"}},
}
RESOURCES_DROPPED_BY_THE_DOOR = {
    "spaced_host": {"uri": "note://My Note"},
    "named_port": {"uri": "db://schema:table"},
    "no_slashes": {"uri": "urn:odd:1"},
    "whoami": {"uri": "odd://whoami"},
}


def write_extras(directory):
    lists = {"prompts": PROMPTS | PROMPTS_LIKE_TOOLS, "resources": RESOURCES | RESOURCES_DROPPED_BY_THE_DOOR}
    doc = {key: [{"name": name, **rest} for name, rest in each.items()] for key, each in lists.items()}
    doc["resourceTemplates"] = [{"name": "page", "uriTemplate": "odd://pages/{id}", "description": None}]
    doc |= {"schema_version": 1, "server": {"command": COMMAND}}
    (directory / "extras.snapshot.json").write_text(json.dumps(doc))
