"""Serve providers' tools to the Keystone door, or to callers from an identity provider.

The settings are BOX_* variables; `stdio-box doctor` checks them. In the image `launch` starts this
command. Started by hand, it runs the children under its own uid and installs the server at the first call.
"""

import argparse
import os

import trio

from stdiobox import logs
from stdiobox.cli import options
from stdiobox.daemon.serve import serve
from stdiobox.provider.catalog import load_catalog
from stdiobox.provider.served import load_settings, served_providers

add_arguments = options.add_spawner


def run(args: argparse.Namespace) -> int:
    inherited, settings = options.inherited(args), load_settings(os.environ)
    logs.setup(settings.log_level)
    options.warn_of_unknown_settings("serve")
    trio.run(serve, settings, served_providers(settings, check=load_catalog), inherited)
    return 0
