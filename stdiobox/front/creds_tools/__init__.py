"""The fourteen `creds_*` tools: the face of the accounts layer that an administrator uses from chat."""

from stdiobox.front.creds_tools.definitions import CHANGING, DEFINITIONS, NAMES
from stdiobox.front.creds_tools.dispatch import Answer, BoxFacts, CredsTools

__all__ = ["CHANGING", "DEFINITIONS", "NAMES", "Answer", "BoxFacts", "CredsTools"]
