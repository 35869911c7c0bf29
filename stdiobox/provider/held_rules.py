"""What a held CLI's descriptor must satisfy beyond its schema."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stdiobox.provider import held
from stdiobox.provider.held import PLACEHOLDER, CliServer, Operation, Parameter, ParameterType, Step

Problem = tuple[str, str]

ROOT = "server.cli"
HOLDER_VARIABLES = ("HOME", "TMPDIR")
KEYS_OF_ANY_PARAMETER = {"type", "description", "optional"}
KEYS_BY_TYPE = {
    ParameterType.TEXT: {"pattern", "max_length"},
    ParameterType.CHOICE: {"choices"},
    ParameterType.INTEGER: {"minimum", "maximum"},
    ParameterType.INPUT_FILE: {"max_bytes"},
}


@dataclass(frozen=True)
class _Fields:
    known: frozenset[str]
    secret: frozenset[str]
    urls: frozenset[str]
    in_every_variant: frozenset[str]


@dataclass(frozen=True)
class _Template:
    path: str
    text: str
    in_argv: bool
    may_be_left_out: bool


def problems(descriptor: Mapping[str, Any]) -> list[Problem]:
    """Every (path, message) for a whole descriptor that has passed the schema and has `server.cli`."""
    raw = descriptor["server"]["cli"]
    server, fields = held.parse(raw), _fields(descriptor)
    found = [
        *_server_problems(server),
        *_environment_problems(ROOT, server.env),
        *(p for template in _environment(ROOT, server.env) for p in _template_problems(template, fields, {})),
        *_step_problems(f"{ROOT}.login", server.login, fields, {}),
        *_step_problems(f"{ROOT}.health", server.health, fields, {}),
    ]
    for index, operation in enumerate(server.operations):
        path = f"{ROOT}.operations[{index}]"
        if server.operation(operation.name) is not operation:
            found.append((f"{path}.name", f"operation {operation.name} is defined twice"))
        found += _operation_problems(path, operation, raw["operations"][index], fields)
    for index, entry in enumerate(descriptor["fields"]):
        if isinstance(entry.get("to"), Mapping):
            found.append((f"fields[{index}].to", f"a CLI takes this field as {{{entry['name']}}} in argv"))
    return found


def _fields(descriptor: Mapping[str, Any]) -> _Fields:
    entries = descriptor["fields"]
    known = frozenset(entry["name"] for entry in entries)
    return _Fields(
        known=known,
        secret=frozenset(entry["name"] for entry in entries if entry["secret"]),
        urls=frozenset(entry["name"] for entry in entries if entry["type"] == "url"),
        in_every_variant=known.intersection(*(variant["fields"] for variant in descriptor["variants"])),
    )


def _server_problems(server: CliServer) -> Iterator[Problem]:
    if "/" in server.program and not server.program.startswith("/"):
        yield f"{ROOT}.program", "must be a name on PATH or an absolute path"
    for index, name in enumerate(server.session_files):
        if name.startswith("~") or {"", ".", ".."}.intersection(name.split("/")):
            yield f"{ROOT}.session_files[{index}]", "must be a file's path below the home, as in .tool/token"


def _environment_problems(path: str, env: Mapping[str, str]) -> Iterator[Problem]:
    for name in HOLDER_VARIABLES:
        if name in env:
            yield f"{path}.env.{name}", f"{name} is set by the box, to a directory of the profile's own"


def _operation_problems(
    path: str, operation: Operation, raw: Mapping[str, Any], fields: _Fields
) -> Iterator[Problem]:
    params = {param.name: param for param in operation.params}
    if operation.name.startswith("creds_"):
        yield f"{path}.name", "names that start with creds_ belong to the box"
    yield from _step_problems(path, operation.step, fields, params)
    used = {name for template in _templates(path, operation.step) for name in _names(template.text)}
    for name, param in params.items():
        if name not in used:
            yield f"{path}.params.{name}", f"is never used; write {{{name}}} in argv"
        yield from ((f"{path}.params.{name}", m) for m in _parameter_problems(param, raw["params"][name]))
    inputs = sum(param.max_bytes for param in operation.params if param.type is ParameterType.INPUT_FILE)
    if inputs > held.MAX_CALL_INPUT_BYTES:
        yield f"{path}.params", f"the input files may hold {held.MAX_CALL_INPUT_BYTES} bytes together at most"


def _parameter_problems(param: Parameter, raw: Mapping[str, Any]) -> Iterator[str]:
    if param.name in held.RESERVED_PARAMETERS:
        yield f"{param.name} is reserved; choose another name"
    for key in sorted(raw.keys() - KEYS_OF_ANY_PARAMETER - KEYS_BY_TYPE.get(param.type, set())):
        yield f"{key} does not apply to type {param.type.value}"
    if param.type is ParameterType.CHOICE and not param.choices:
        yield "type choice needs choices"
    if param.minimum > param.maximum:
        yield f"minimum {param.minimum} is above maximum {param.maximum}"
    try:
        re.compile(param.pattern or "")
    except (re.error, OverflowError) as error:
        yield f"pattern is not a regular expression: {error}"


def _step_problems(
    path: str, step: Step, fields: _Fields, params: Mapping[str, Parameter]
) -> Iterator[Problem]:
    yield from _environment_problems(path, step.env)
    for index, entry in enumerate(step.argv):
        if isinstance(entry, tuple) and not any(_names(text) for text in entry):
            yield f"{path}.argv[{index}]", "a group needs a {parameter} that decides whether it is kept"
    for template in _templates(path, step):
        yield from _template_problems(template, fields, params)


def _templates(path: str, step: Step) -> Iterator[_Template]:
    for index, entry in enumerate(step.argv):
        grouped = isinstance(entry, tuple)
        for text in entry if grouped else [str(entry)]:
            yield _Template(f"{path}.argv[{index}]", text, in_argv=True, may_be_left_out=grouped)
    if step.stdin is not None:
        yield _Template(f"{path}.stdin", step.stdin, in_argv=False, may_be_left_out=False)
    yield from _environment(path, step.env)


def _environment(path: str, env: Mapping[str, str]) -> Iterator[_Template]:
    for name, text in env.items():
        yield _Template(f"{path}.env.{name}", text, in_argv=False, may_be_left_out=True)


def _names(text: str) -> list[str]:
    return [match["name"] for match in PLACEHOLDER.finditer(text)]


def _template_problems(
    template: _Template, fields: _Fields, params: Mapping[str, Parameter]
) -> Iterator[Problem]:
    for match in PLACEHOLDER.finditer(template.text):
        name, form = match["name"], match["form"]
        if name in fields.known:
            message = _field_problem(name, form, template, fields)
        elif name in params:
            message = _use_problem(params[name], form, template)
        else:
            known = ", ".join([*params, *sorted(fields.known)])
            message = f"unknown placeholder {match[0]}; known here: {known}"
        if message:
            yield template.path, message


def _field_problem(name: str, form: str | None, template: _Template, fields: _Fields) -> str | None:
    if name in fields.secret and template.in_argv and form != "file":
        return f"secret field {name} cannot be passed as an argument; use stdin, env or {{{name}.file}}"
    if form == "host" and name not in fields.urls:
        return f"{{{name}.host}} needs a field of type url"
    if name not in fields.in_every_variant and not template.may_be_left_out:
        return f"field {name} is not in every variant, so it can stand only in env or in a group of argv"
    return None


def _use_problem(param: Parameter, form: str | None, template: _Template) -> str | None:
    if form:
        return f".{form} applies to fields, and {param.name} is a parameter"
    if param.optional and not template.may_be_left_out:
        return f'{param.name} is optional, so it needs a group of argv, as in ["--flag", "{{{param.name}}}"]'
    return None
