"""Definitions of tools as real servers get them wrong, by name."""

from functools import reduce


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
}
