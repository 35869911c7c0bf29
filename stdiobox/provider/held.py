"""The `cli` form of `server`: a command-line program whose login the box keeps."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Tools of the runner itself. No operation can have such a name, so no caller can reach them.
CHECK_TOOL = "holder/check"
HEALTH_TOOL = "holder/health"
REENROLL_TOOL = "holder/reenroll"

RESERVED_PARAMETERS = frozenset({"job_id", "job_root", "cwd", "home"})

DEFAULT_TEXT_CHARACTERS = 1024
DEFAULT_INPUT_BYTES = 1024 * 1024
DEFAULT_OUTPUT_BYTES = 256 * 1024
MAX_CALL_INPUT_BYTES = 16 * 1024 * 1024
DEFAULT_OPERATION_SECONDS = 60
DEFAULT_LOGIN_SECONDS = 30
DEFAULT_HEALTH_SECONDS = 15
LARGEST_INTEGER = 2**53 - 1  # beyond this, JSON clients round

# A doubled brace is the program's own syntax, as in a Go template, and stays as it is.
PLACEHOLDER = re.compile(r"(?<!\{)\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?:\.(?P<form>file|host))?\}")

# The syntax that means the same to Python and to a JSON Schema validator, which reads ECMAScript's.
_ESCAPE = r"\\(?:[dDwWsSbfnrtv^$\\.*+?()\[\]{}|/]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})"
# Atomic groups, because Python 3.11.2 gets a possessive repeat of a group wrong.
_PORTABLE = re.compile(
    rf"""(?> (?: {_ESCAPE} | \\B
        | \[ \^?+ (?> (?: {_ESCAPE} | \\- | [^\]\\] )+ ) \]
        | \( (?> \?[:=!] | \?<[=!] | ) (?!\?)
        | (?: [*+?] | \{{ \d+ (?:,\d*)? \}} ) \??+ (?!\+)
        | [^\\\[\]{{}}(*+?]
    )* )""",
    re.VERBOSE,
)

Argument = str | tuple[str, ...]


class ParameterType(enum.Enum):
    TEXT = "text"
    CHOICE = "choice"
    INTEGER = "integer"
    BOOLEAN = "boolean"
    INPUT_FILE = "input_file"
    OUTPUT_FILE = "output_file"


@dataclass(frozen=True)
class Parameter:
    name: str
    type: ParameterType
    description: str = ""
    optional: bool = False
    pattern: str | None = None
    max_length: int = DEFAULT_TEXT_CHARACTERS
    choices: tuple[str, ...] = ()
    minimum: int = 0  # a negative number reads as a flag, so the descriptor has to ask for one
    maximum: int = LARGEST_INTEGER
    max_bytes: int = DEFAULT_INPUT_BYTES


@dataclass(frozen=True)
class Step:
    """One run of the program. A tuple in `argv` is a group, kept or left out as a whole."""

    argv: tuple[Argument, ...]
    stdin: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    timeout_seconds: float = DEFAULT_OPERATION_SECONDS
    max_output_bytes: int = DEFAULT_OUTPUT_BYTES


@dataclass(frozen=True)
class Operation:
    name: str
    description: str
    step: Step
    params: tuple[Parameter, ...] = ()
    read_only: bool = False


@dataclass(frozen=True)
class CliServer:
    program: str
    env: Mapping[str, str]
    login: Step
    health: Step
    session_files: tuple[str, ...]
    operations: tuple[Operation, ...]

    def operation(self, name: str) -> Operation | None:
        return next((operation for operation in self.operations if operation.name == name), None)


def tool_definitions(server: CliServer) -> list[dict[str, Any]]:
    """The operations as MCP tools, in the form for callers who send and receive files inline."""
    return [
        {
            "name": operation.name,
            "description": operation.description,
            "inputSchema": input_schema(operation, paths=False),
            "annotations": {"readOnlyHint": operation.read_only},
        }
        for operation in server.operations
    ]


def input_schema(operation: Operation, *, paths: bool) -> dict[str, Any]:
    """With `paths`, the form for a job, which names files under its root."""
    return {
        "type": "object",
        "properties": {param.name: _property(param, paths) for param in operation.params},
        "required": [param.name for param in operation.params if not param.optional],
        "additionalProperties": False,
    }


def _property(param: Parameter, paths: bool) -> dict[str, Any]:
    schema, note = _file_schema(param, paths) if param.type.value.endswith("_file") else (_schema(param), "")
    if param.pattern is not None and "pattern" not in schema:
        note = f"It must match the Python regular expression {param.pattern}"
    description = f"{param.description} {note}".strip()
    return {**schema, "description": description} if description else schema


def _schema(param: Parameter) -> dict[str, Any]:
    if param.type is ParameterType.CHOICE:
        return {"type": "string", "enum": list(param.choices)}
    if param.type is ParameterType.INTEGER:
        return {"type": "integer", "minimum": param.minimum, "maximum": param.maximum}
    if param.type is ParameterType.BOOLEAN:
        return {"type": "boolean"}
    text = {"type": "string", "maxLength": param.max_length}
    if param.pattern is None or not _PORTABLE.fullmatch(param.pattern):
        return text
    # The grammar matches the whole text, while a JSON Schema pattern matches anywhere in it.
    anchored = param.pattern.startswith("^") and param.pattern.endswith("$")
    return {**text, "pattern": param.pattern if anchored else f"^(?:{param.pattern})$"}


def _file_schema(param: Parameter, paths: bool) -> tuple[dict[str, Any], str]:
    string = {"type": "string"}
    if param.type is ParameterType.OUTPUT_FILE:
        return string, (
            "The path to write, relative to the job's directory."
            if paths
            else "A name for the file, which comes back as an embedded resource."
        )
    if paths:
        return (
            string,
            f"The path of a file of at most {param.max_bytes} bytes, relative to the job's directory.",
        )
    inline = {
        "type": "object",
        "properties": {"name": string, "text": string, "base64": string},
        "required": ["name"],
        "additionalProperties": False,
    }
    return inline, f"A file of at most {param.max_bytes} bytes: its name, and either text or base64."
