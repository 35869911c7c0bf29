"""Install a provider's server from its lock file into the cache, and print where it is.

Exit status: 2 for a wrong setting or provider, 3 when the install fails.
"""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path

from stdiobox import logs
from stdiobox import settings as table
from stdiobox.cli.served import provider_dir
from stdiobox.provider.descriptor import Provider
from stdiobox.provider.loading import find_provider, load_provider
from stdiobox.refusals import Refusal
from stdiobox.settings import ConfigError, Settings
from stdiobox.system import launch, owners, servers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--provider-dir", metavar="DIR", help="or a shipped name; default: BOX_PROVIDER_DIR")
    parser.add_argument("--cache", metavar="DIR", type=Path, help="default: BOX_CACHE_DIR")


def run(args: argparse.Namespace) -> int:
    settings = table.load(os.environ)
    logs.setup(settings.log_level)
    if not args.provider_dir and settings.provider_dir == table.PACKAGES_DIR:
        raise ConfigError(["--provider-dir, BOX_PROVIDER_DIR or BOX_PROVIDER is required"])
    provider = load_provider(
        find_provider(args.provider_dir) if args.provider_dir else provider_dir(settings)
    )
    settings = replace(settings, debug=False, cache_dir=(args.cache or settings.cache_dir).absolute())
    try:
        server = servers.provide(settings, provider, _installer_uid(settings, provider))
    except Refusal:
        return launch.EXIT_INSTALL_FAILED
    facts = vars(server.install) if server.install else {}
    print(json.dumps({"provider": provider.name, **facts, "program": server.program.argv}))
    return 0


def _installer_uid(settings: Settings, provider: Provider) -> int | None:
    if os.geteuid() != 0 or servers.ready_program(settings, provider):
        return None
    owners.check_dedicated("the cache", settings.cache_dir)
    try:
        launch.check_installer(settings, [provider])
    except owners.NoIsolation as reason:
        logs.get("install").warning("install_isolation_unavailable", reason=str(reason))
        return None
    return owners.INSTALLER_UID
