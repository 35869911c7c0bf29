"""Install the provider's server, then run the box. This is what the image starts.

As root it splits into a small spawner that stays root and the wrapper (uid 10001), and each child gets
a uid of its own. Otherwise children share the wrapper's uid, and the log says so.

Exit status: 2 for a wrong setting, 3 when the install fails. Of several providers, one that cannot be
installed is reported, and the rest serve.
"""

import argparse
import os
import signal
import sys

from stdiobox import logs
from stdiobox.daemon.launch import launch
from stdiobox.provider.served import load_settings, served_providers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Everything comes from the `BOX_*` settings."""


def run(args: argparse.Namespace) -> int:
    # A stop during the install is a clean stop too. The installer dies with us.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    settings = load_settings(os.environ)
    logs.setup(settings.log_level)
    selection = served_providers(settings)
    optional = selection.names if len(selection.names) > 1 else ()
    launch(settings, selection.providers, ["serve"], optional=optional, has_store=not settings.store_url)
