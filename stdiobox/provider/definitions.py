"""A server's tools, prompts and resources as they can be served. Clients reject a list for one bad entry."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from stdiobox.provider.snapshot import Definition
from stdiobox.wire.extras import Entry


class _Icon(msgspec.Struct, rename="camel"):
    src: str
    mime_type: str = ""
    sizes: tuple[str, ...] = ()
    theme: Literal["dark", "light"] = "light"


class _Execution(msgspec.Struct, rename="camel"):
    task_support: Literal["forbidden", "optional", "required"] = "forbidden"


_OF_ALL = {"title": str, "description": str, "annotations": dict, "icons": list[_Icon], "_meta": dict}
_OF_TOOL = {**_OF_ALL, "execution": _Execution, "outputSchema": dict}
_OF_EXTRA = {**_OF_ALL, "arguments": list, "mimeType": str, "size": int}
_OF_ARGUMENT = {"name": str, "title": str, "description": str, "required": bool}
_TOOL_FLAGS = ("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")
_OF_TOOL_HINTS = {"title": str, **dict.fromkeys(_TOOL_FLAGS, bool)}
_OF_RESOURCE_HINTS = {
    "audience": list[Literal["user", "assistant"]],
    "priority": Annotated[float, msgspec.Meta(ge=0, le=1)],
    "lastModified": Annotated[datetime, msgspec.Meta(tz=True)],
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
    tool = _sound(definition, _OF_TOOL)
    schema = definition.get("inputSchema")
    tool["inputSchema"] = _object_schema(schema if isinstance(schema, dict) else {})
    if tool.get("outputSchema", {}).get("type") == "object":
        tool["outputSchema"] = _object_schema(tool["outputSchema"])
    if hints := tool.get("annotations"):
        tool["annotations"] = _sound(hints, _OF_TOOL_HINTS)
    return tool


def mended_extra(entry: Entry) -> Entry:
    """The same for a prompt, a resource or a template."""
    kept = _sound(entry, _OF_EXTRA)
    if "arguments" in kept:
        arguments = (_sound(each, _OF_ARGUMENT) for each in kept["arguments"] if isinstance(each, dict))
        kept["arguments"] = [each for each in arguments if "name" in each]
    if "annotations" in kept:
        kept["annotations"] = _sound(kept["annotations"], _OF_RESOURCE_HINTS)
    return kept


def _sound(members: Mapping[str, Any], shapes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if key not in shapes or _fits(value, shapes[key])}


def _object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    kept = _sound(schema, _OF_SCHEMA)
    if "properties" in kept:
        # `true` and `false` are schemas too, but not to the TypeScript client.
        kept["properties"] = {
            name: each if isinstance(each, dict) else {"not": {}} if each is False else {}
            for name, each in kept["properties"].items()
        }
    return kept | {"type": "object"}


def _fits(value: object, shape: Any) -> bool:
    try:
        # A snapshot keeps a number with a fraction as it was written.
        msgspec.convert(float(bytes(value)) if isinstance(value, msgspec.Raw) else value, shape)
    except msgspec.ValidationError:
        return False
    return True
