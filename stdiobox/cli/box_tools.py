"""Print the names of the creds_* tools, as a JSON array on one line."""

import argparse
import json

from stdiobox.front.creds_tools import NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    print(json.dumps(NAMES))
    return 0
