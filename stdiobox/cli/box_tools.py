"""Print the names of the creds_* tools, as a JSON array on one line."""

import argparse
import json

from stdiobox.front.creds_tools.definitions import names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--self-service", action="store_true", help="also the two tools of BOX_SELF_SERVICE")


def run(args: argparse.Namespace) -> int:
    print(json.dumps(names(args.self_service)))
    return 0
