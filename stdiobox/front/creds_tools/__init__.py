"""The `creds_*` tools: fourteen for administrators, and two for people's own accounts."""

from stdiobox.front.creds_tools.definitions import (
    ALL_NAMES,
    CHANGING,
    DEFINITIONS,
    NAMES,
    SELF_SERVICE_NAMES,
    listed,
    names,
)
from stdiobox.front.creds_tools.dispatch import Answer, BoxFacts, CredsTools

__all__ = [
    "ALL_NAMES",
    "CHANGING",
    "DEFINITIONS",
    "NAMES",
    "SELF_SERVICE_NAMES",
    "Answer",
    "BoxFacts",
    "CredsTools",
    "listed",
    "names",
]
