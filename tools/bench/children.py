"""The memory of real servers' children, for sizing replicas.

Run `make check-providers` first, which installs them, and then, as root and with no network:
`unshare -n .venv/bin/python -m tools.bench.children`. No tool is called, so these are idle children.
"""

import os
from contextlib import AsyncExitStack

import psutil
import trio

from stdiobox import logs
from stdiobox.daemon.core import open_starter
from stdiobox.provider.account import Account
from stdiobox.provider.loading import find_provider, load_provider
from stdiobox.secret import Secret
from stdiobox.settings import Settings
from tools import testbed

PROVIDERS = ("time", "notion", "atlassian")
CHILDREN = 4


async def mib_a_child(name: str) -> float:
    """What one more child adds: the memory that it shares with no other."""
    provider = load_provider(find_provider(name))
    variant, values = provider.variants[0], provider.discovery.env
    public = {field.name: values[field.name] for field in variant.public_fields}
    secrets = {field.name: Secret(values[field.name]) for field in variant.secret_fields}
    settings = Settings(cache_dir=testbed.ROOT / "providers", shield="off", start_timeout_seconds=300)
    async with open_starter(settings, provider) as starter, AsyncExitStack() as children:
        for number in range(CHILDREN):
            account = Account(f"{name}/{number}", "", 0, variant, public, secrets)
            running = await children.enter_async_context(starter.start(account))
            await running.list_tools()
        private_bytes = sum(each.memory_full_info().uss for each in psutil.Process().children(recursive=True))
    return private_bytes / CHILDREN / 2**20


if __name__ == "__main__":
    logs.setup("ERROR")
    os.environ["PATH"] = f"{testbed.node24()}:{os.environ['PATH']}"
    for name in PROVIDERS:
        print(f"{name}: {trio.run(mib_a_child, name):.0f} MiB a child", flush=True)
