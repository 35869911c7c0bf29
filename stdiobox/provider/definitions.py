"""A server's definition of a tool, as it can be served. Clients reject a whole list for one bad one."""

from typing import Any, Literal

import msgspec

from stdiobox.provider.snapshot import Definition


class _Annotations(msgspec.Struct, rename="camel"):
    title: str = ""
    read_only_hint: bool = False
    destructive_hint: bool = False
    idempotent_hint: bool = False
    open_world_hint: bool = False


class _Icon(msgspec.Struct, rename="camel"):
    src: str
    mime_type: str = ""
    sizes: tuple[str, ...] = ()
    theme: Literal["dark", "light"] = "light"


class _Execution(msgspec.Struct, rename="camel"):
    task_support: Literal["forbidden", "optional", "required"] = "forbidden"


_OPTIONAL = {
    "title": str,
    "description": str,
    "annotations": dict,
    "icons": list[_Icon],
    "execution": _Execution,
    "outputSchema": dict,
    "_meta": dict,
}
_OF_SCHEMA = {"$schema": str, "properties": dict, "required": list[str]}


def fault(definition: Definition) -> str | None:
    """Why it cannot be served: its input is declared to be something other than an object."""
    schema = definition.get("inputSchema")
    if schema is None or schema is True or schema == []:
        return None
    if not isinstance(schema, dict):
        return "its inputSchema is not a schema"
    type = schema.get("type")
    is_object = type in (None, "object") or (isinstance(type, list) and "object" in type)
    return None if is_object else f'its inputSchema has the type {type!r}, and MCP allows only "object"'


def mended(definition: Definition) -> Definition:
    """For one without a `fault`. An optional member of the wrong shape is left out; a sound one is kept."""
    tool = {key: value for key, value in definition.items() if _fits(value, _OPTIONAL.get(key, Any))}
    schema = definition.get("inputSchema")
    tool["inputSchema"] = _object_schema(schema if isinstance(schema, dict) else {})
    if tool.get("outputSchema", {}).get("type") == "object":
        tool["outputSchema"] = _object_schema(tool["outputSchema"])
    if hints := tool.get("annotations"):
        tool["annotations"] = {key: hint for key, hint in hints.items() if _fits({key: hint}, _Annotations)}
    return tool


def _object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in schema.items() if _fits(value, _OF_SCHEMA.get(key, Any))}
    if "properties" in kept:
        # `true` and `false` are schemas too, but not to the TypeScript client.
        kept["properties"] = {
            name: each if isinstance(each, dict) else {"not": {}} if each is False else {}
            for name, each in kept["properties"].items()
        }
    return kept | {"type": "object"}


def _fits(value: object, shape: Any) -> bool:
    try:
        msgspec.convert(value, shape)
    except msgspec.ValidationError:
        return False
    return True
