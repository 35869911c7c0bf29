"""Install a provider's server, start it once, and record its tool list or compare it with the record.

Exit status: 1 when --check finds a difference, 2 for a wrong setting or provider, 3 for a failure.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from stdiobox import logs
from stdiobox import settings as table
from stdiobox.cli import discovery, options
from stdiobox.provider import changes, snapshot
from stdiobox.provider.catalog import build_catalog
from stdiobox.provider.loading import ProviderError
from stdiobox.refusals import Refusal

EXIT_DIFFERENT = 1
EXIT_FAILED = 3
STDOUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_provider_dir(parser)
    parser.add_argument(
        "--out", metavar="FILE", help=f"or - for stdout; default: the provider's {snapshot.FILE}"
    )
    parser.add_argument("--check", action="store_true", help="write nothing, and show how FILE differs")
    parser.add_argument("--env-file", metavar="FILE", help="a real account's fields, for manual discovery")
    parser.add_argument("--unquote", action="store_true", help="strip quotes and comments from its values")


def run(args: argparse.Namespace) -> int:
    settings = table.load(os.environ)
    logs.setup(settings.log_level)
    provider = options.provider(args)
    real = discovery.read_env_file(args.env_file, provider, args.unquote) if args.env_file else None
    path = provider.directory / snapshot.FILE if args.out in (None, STDOUT) else Path(args.out)
    try:
        live = snapshot.document(provider, discovery.list_tools(settings, provider, real))
    except Refusal as refusal:
        discovery.report_failure(refusal)
        return EXIT_FAILED
    if args.check:
        return _check(path, live)
    try:
        build_catalog(provider, live["tools"])
    except ProviderError as error:
        # Still written: the author needs the names in order to write the rules for them.
        print(*(f"warning: {problem}" for problem in error.problems), sep="\n", file=sys.stderr)
    text = snapshot.render(live).encode()
    if args.out == STDOUT:
        sys.stdout.buffer.write(text)
        return 0
    try:
        _replace(path, text)
    except OSError as error:
        print(f"error: cannot write {path}: {error.strerror}. Try --out -.", file=sys.stderr)
        return EXIT_FAILED
    print(f"wrote {len(live['tools'])} tools to {path}", file=sys.stderr)
    return 0


def _check(path: Path, live: dict[str, Any]) -> int:
    try:
        lines = changes.describe(snapshot.read(path), live)
    except ProviderError as error:
        lines = error.problems
    report = "\n".join(lines or [f"{path} matches the server's {len(live['tools'])} tools"])
    sys.stdout.buffer.write(f"{report}\n".encode(errors="backslashreplace"))
    return EXIT_DIFFERENT if lines else 0


def _replace(path: Path, text: bytes) -> None:
    """The old snapshot stays whole until the new one is. A pipe or a device is only written to."""
    if path.exists() and not path.is_file():
        path.write_bytes(text)
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
