"""JSON lines on stderr. Every value is JSON-encoded, so no text can forge a line."""

import atexit
import json
import os
import stat
import sys
from contextlib import suppress

from stdiobox import stamps
from stdiobox.log_writer import LogWriter
from stdiobox.refusals import unwrap

LEVELS = {"DEBUG": 10, "INFO": 20, "WARNING": 30, "ERROR": 40, "CRITICAL": 50}

_encode = json.JSONEncoder(default=str, check_circular=False, separators=(",", ":")).encode
_threshold = LEVELS["INFO"]
_writer: LogWriter | None = None


def setup(level: str) -> None:
    global _threshold
    _threshold = LEVELS[level]


def never_wait() -> None:
    """For a daemon, which must go on when nobody reads its stderr. A file needs no reader."""
    global _writer
    with suppress(OSError, ValueError, AttributeError):
        fd = sys.stderr.fileno()
        if _writer is None and not stat.S_ISREG(os.fstat(fd).st_mode):
            _writer = LogWriter(fd, _dropped_notice)
            atexit.register(_writer.finish)


def dropped_lines() -> int:
    return _writer.dropped if _writer else 0


class Logger:
    def __init__(self, name: str) -> None:
        self._name = name

    def debug(self, event: str, /, **fields: object) -> None:
        self._write("DEBUG", event, fields)

    def info(self, event: str, /, **fields: object) -> None:
        self._write("INFO", event, fields)

    def warning(self, event: str, /, **fields: object) -> None:
        self._write("WARNING", event, fields)

    def error(self, event: str, /, **fields: object) -> None:
        self._write("ERROR", event, fields)

    def bug(self, event: str, error: BaseException, /, **fields: object) -> None:
        """Log where an unexpected exception arose. Its text could quote a secret, so that is left out."""
        error = unwrap(error)
        where, frame = [], error.__traceback__
        while frame is not None:
            where.append(f"{frame.tb_frame.f_globals.get('__name__')}:{frame.tb_lineno}")
            frame = frame.tb_next
        self.error(event, error=type(error).__name__, where=where, **fields)

    def _write(self, level: str, event: str, fields: dict[str, object]) -> None:
        if LEVELS[level] < _threshold:
            return
        line = _line(level, self._name, event, fields)
        if _writer:
            _writer.write(line.encode(), important=LEVELS[level] >= LEVELS["ERROR"])
            return
        # A full disk or a closed pipe under the log must not fail the work that is being logged.
        with suppress(OSError):
            sys.stderr.write(line)


def _line(level: str, logger: str, event: str, fields: dict[str, object]) -> str:
    return _encode({"ts": stamps.now(), "level": level, "logger": logger, "event": event, **fields}) + "\n"


def _dropped_notice(count: int) -> bytes:
    fields: dict[str, object] = {"count": count, "hint": "Whatever reads the box's stderr fell behind."}
    return _line("WARNING", "stdio_box.logs", "log_lines_dropped", fields).encode()


def get(room: str) -> Logger:
    return Logger(f"stdio_box.{room}")
