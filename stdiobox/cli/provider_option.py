"""`--provider-dir`, for the commands that work on one provider and need no other setting."""

import argparse
import os

from stdiobox.provider.descriptor import Provider
from stdiobox.provider.loading import DESCRIPTOR_FILE, find_provider, load_provider
from stdiobox.settings import PACKAGES_DIR, ConfigError

MOUNT_POINT = PACKAGES_DIR.with_name("provider")


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--provider-dir",
        metavar="DIR",
        help="or a shipped provider's name; default: BOX_PROVIDER_DIR, BOX_PROVIDER or this directory",
    )


def load(args: argparse.Namespace) -> Provider:
    return load_provider(find_provider(args.provider_dir or _implied()))


def _implied() -> str:
    if directory := os.environ.get("BOX_PROVIDER_DIR", "").strip():
        return directory
    if name := os.environ.get("BOX_PROVIDER", "").strip():
        return str(PACKAGES_DIR / name) if os.path.isdir(PACKAGES_DIR / name) else name
    for directory in (os.curdir, str(MOUNT_POINT)):
        if os.path.isfile(os.path.join(directory, DESCRIPTOR_FILE)):
            return directory
    raise ConfigError(["--provider-dir, BOX_PROVIDER_DIR or BOX_PROVIDER is required"])
