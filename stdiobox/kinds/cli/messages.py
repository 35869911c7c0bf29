"""What passes over the runner's pipes besides plain MCP: its configuration, its login, and files."""

import base64
import mimetypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, urlsplit

from stdiobox.kinds.cli.grammar import File, Value
from stdiobox.provider.held import CliServer

OPEN_METHOD = "holder/open"
SESSION_NOTIFICATION = "holder/session"


@dataclass(frozen=True)
class SavedLogin:
    """The content of each session file that exists."""

    files: dict[str, bytes] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Opening:
    """Sent once, after the handshake. Over a pipe the values show in no process's environment."""

    server: CliServer
    values: dict[str, str] = field(repr=False)
    secret_fields: tuple[str, ...]
    session: SavedLogin
    max_message_bytes: int


def inline_arguments(values: Mapping[str, Value]) -> dict[str, object]:
    """Checked values in the door's form again, which is the only one that the runner knows."""
    return {name: _inline(value) for name, value in values.items()}


def _inline(value: Value) -> object:
    if isinstance(value, File):
        return {"name": value.name, "base64": base64.b64encode(value.content).decode()}
    return value.name if isinstance(value, PurePosixPath) else value


def resource_block(parameter: str, file: File) -> dict[str, object]:
    try:
        body = {"text": file.content.decode()} if b"\0" not in file.content else None
    except UnicodeDecodeError:
        body = None
    # A compressed file is not of the type of what is inside it.
    guessed, compression = mimetypes.guess_type(f"/{file.name}")
    mime_type = (None if compression else guessed) or ("text/plain" if body else "application/octet-stream")
    body = body or {"blob": base64.b64encode(file.content).decode()}
    uri = f"held:///{parameter}/{quote(file.name)}"
    return {"type": "resource", "resource": {"uri": uri, "mimeType": mime_type, **body}}


def read_resource(block: Mapping[str, Any]) -> tuple[str, bytes]:
    """The parameter and the content of a block that `resource_block` made."""
    resource = block["resource"]
    parameter = urlsplit(resource["uri"]).path.split("/")[1]
    if "text" in resource:
        return parameter, resource["text"].encode()
    # Strictly: if a short secret happened to occur in the base64 and was masked, the file is not whole.
    return parameter, base64.b64decode(resource["blob"], validate=True)
