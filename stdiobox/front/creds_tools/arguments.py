"""Holding a call's arguments to the tool's own schema. No refusal shows a value."""

from collections.abc import Mapping
from typing import Any

from stdiobox.accounts import fields
from stdiobox.provider.descriptor import Provider
from stdiobox.refusals import invalid

_TYPES = {
    "string": (str, "a string"),
    "integer": (int, "a whole number"),
    "boolean": (bool, "true or false"),
    "object": (dict, "an object whose values are strings"),
}


def read_arguments(
    provider: Provider, definition: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Every argument of the tool, with its default or None where it is absent. A null counts as absent."""
    known = definition["inputSchema"]["properties"]
    # Before all else, so that whoever sent a secret learns of that and not of a lesser mistake.
    nested = [name for value in given.values() if isinstance(value, dict) for name in value]
    fields.refuse_secrets(provider, [*(name for name in given if name not in known), *nested])
    takes = f"{definition['name']} takes {', '.join(known) or 'no arguments'}."
    if unknown := [name for name in given if name not in known]:
        raise invalid(f"Unknown argument: {fields.shown(unknown)}.", takes)
    arguments = {}
    for name, schema in known.items():
        value = given.get(name)
        # JSON Schema counts 1.0 as an integer, and some clients write every number so.
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is None and name in definition["inputSchema"].get("required", ()):
            raise invalid(f"The argument {name} is required.", schema["description"])
        if value is not None and not _fits(value, schema["type"]):
            raise invalid(f"The argument {name} must be {_TYPES[schema['type']][1]}.", schema["description"])
        arguments[name] = schema.get("default") if value is None else value
    return arguments


def _fits(value: object, kind: str) -> bool:
    if isinstance(value, dict) and not all(isinstance(each, str) for each in value.values()):
        return False
    return type(value) is _TYPES[kind][0]
