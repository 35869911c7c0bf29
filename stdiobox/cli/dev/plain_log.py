"""The box's JSON log, put into short lines for the person who watches `stdio-box dev`."""

import io
import json
from typing import Any, TextIO

from stdiobox.cli.dev.call import printable

# What dev says in its own words, or what ends it with an error of its own.
_SAID_ELSEWHERE = {"child_isolation_unavailable", "provider_install_failed"}
_ENVELOPE = ("ts", "level", "logger", "event")


class PlainLog(io.StringIO):
    """Takes the place of stderr. The log writes each record at once; other text passes as it is."""

    def __init__(self, stderr: TextIO) -> None:
        super().__init__()
        self._stderr = stderr

    def write(self, text: str) -> int:
        if not text.startswith('{"ts":'):
            self._stderr.write(text)
        elif line := plain(json.loads(text)):
            self._stderr.write(printable(line) + "\n")
        return len(text)


def plain(record: dict[str, Any]) -> str | None:
    """None for a record that only --verbose shows."""
    match record:
        case {"event": event} if event in _SAID_ELSEWHERE:
            return None
        case {"event": "install_progress", "line": str(line)}:
            # uv ends with a line for each package.
            return None if line.startswith("+ ") else f"install: {line}"
        case {"event": "provider_installed", "from_cache": False, "duration_ms": duration_ms}:
            return f"install: done in {duration_ms / 1000:.1f} s"
        case {"logger": "stdio_box.child.stderr", "line": line}:
            return f"server: {line}"
        case {"event": "call", "tool": tool, "outcome": outcome, "code": code, "duration_ms": duration_ms}:
            return f"call: {tool}: {code or outcome} in {duration_ms} ms"
        case {"event": "form_submitted", "profile": profile, "fate": fate}:
            return f"form: the secrets of {profile} were {'saved' if fate == 'saved' else 'not saved'}"
        case {"event": "egress_advice", "allow": allow}:
            unread = allow.startswith("egress.hosts")
            caveat = "  # if the server sends its secret there, write a swap rule instead" if unread else ""
            return f"shield: to allow that, {_addition(allow)}{caveat}"
        case {
            "event": "placeholder_not_swapped",
            "field": field,
            "place": place,
            "host": host,
            "allow": allow,
        }:
            cure = f"To swap it, {_addition(allow)}" if allow else "No rule can swap it there."
            return f"warning: {host} got the placeholder of {field}, not the secret, in {place}. {cure}"
        case {"level": "WARNING" | "ERROR" | "CRITICAL" as level, "event": event}:
            details = (f"{key}={value}" for key, value in record.items() if key not in _ENVELOPE)
            return " ".join([f"{level.lower()}: {event}", *details])
    return None


def _addition(allow: str) -> str:
    key, _, line = allow.partition(": ")
    return f"add this line under {key} in box.yaml: {line}"
