"""What `doctor` finds out about a box, without starting it."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


@dataclass(frozen=True)
class Diagnosis:
    check: str
    verdict: Level
    message: str
    cure: str = ""
