"""Writes the text of a new provider: from a commented template, or from what its author has said."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stdiobox.provider.command import parse_command
from stdiobox.provider.descriptor import Field, FieldType, Naming
from stdiobox.provider.loading import BOX_FILE, DESCRIPTOR_FILE

TEMPLATE_KINDS = ("stdio", "remote", "cli")

_TEMPLATES = Path(__file__).parent / "templates"
_UNUSED = Field("UNUSED", hint="No variant uses this; a descriptor must declare at least one field")


@dataclass(frozen=True)
class Draft:
    """A stdio provider with one variant. Without `placeholders`, discovery is manual."""

    name: str
    title: str
    command: str
    bin: str
    static_env: Mapping[str, str]
    fields: tuple[Field, ...]
    check: Mapping[str, Mapping[str, Any]]
    naming: Naming
    placeholders: Mapping[str, str] | None


def template_files(kind: str, name: str, title: str) -> dict[str, str]:
    heading = f"name: {_json(name)}\ntitle: {_json(title)}\n"
    files = {DESCRIPTOR_FILE: _template(f"{kind}.yaml").replace("name: example\ntitle: Example\n", heading)}
    return files | {BOX_FILE: _template(BOX_FILE)} if kind == "stdio" else files


def placeholder(field: Field) -> str:
    return "https://discovery.invalid" if field.type is FieldType.URL else "discovery-placeholder"


def descriptor(draft: Draft) -> str:
    ((kind, check),) = draft.check.items()
    naming = draft.naming
    tools = {
        "strip_prefix": naming.strip_prefix,
        "normalize": "snake" if naming.snake else "",
        "rename": naming.rename,
        "hide": naming.hide,
    }
    lines = [
        "schema_version: 1",
        *_pairs({"name": draft.name, "title": draft.title}, 0),
        "server:",
        *_pairs(
            {"command": draft.command, "bin": draft.bin, "lock": parse_command(draft.command).kind.lock}, 2
        ),
        *_section("static_env", draft.static_env, 2),
        "# People read each hint on the form. Say where to find the value.",
        "fields:",
        *(f"  - {_field(field)}" for field in draft.fields or [_UNUSED]),
        "variants:",
        "  - name: default",
        *_pairs({"fields": [field.name for field in draft.fields]}, 4),
        "    checks:",
        f"      - {kind}:",
        *_pairs(check, 10),
        *_section("tools", {key: value for key, value in tools.items() if value}, 0),
        "discovery:",
        f"  mode: {'manual' if draft.placeholders is None else 'placeholder'}",
        *_section("env", draft.placeholders or {}, 2),
    ]
    return "\n".join(lines) + "\n"


def _template(name: str) -> str:
    return (_TEMPLATES / name).read_text(encoding="utf-8")


def _field(field: Field) -> str:
    name, hint = _json(field.name), _json(field.hint)
    return f"{{name: {name}, type: {field.type}, secret: {_json(field.secret)}, hint: {hint}}}"


def _section(name: str, values: Mapping[str, Any], indent: int) -> list[str]:
    return [f"{' ' * indent}{name}:", *_pairs(values, indent + 2)] if values else []


def _pairs(values: Mapping[str, Any], indent: int) -> list[str]:
    return [
        f"{' ' * indent}{key if re.fullmatch(r'[A-Za-z_0-9]+', key) else _json(key)}: {_json(value)}"
        for key, value in values.items()
    ]


def _json(value: Any) -> str:
    """JSON is YAML, and reads the same in every version of it."""
    return json.dumps(value, ensure_ascii=False)
