import sys
from contextlib import asynccontextmanager

import pytest

from stdiobox import settings
from stdiobox.daemon.spawning import open_spawner
from stdiobox.provider.loading import load_provider
from support.providers import write_provider


@pytest.fixture
def open_inline(tmp_path):
    """Opens an inline spawner whose program is a bare Python: a launch's arguments are its code."""

    @asynccontextmanager
    async def opener(static_env=None, **env):
        provider = load_provider(write_provider(tmp_path, static_env=static_env))
        usual = {"BOX_DEBUG": "1", "BOX_CHILD_ARGV_OVERRIDE": f"{sys.executable} -IS -c"}
        chosen = settings.load(usual | {"BOX_RUN_DIR": str(tmp_path / "run")} | env)
        async with open_spawner(chosen, [provider]) as spawner:
            yield spawner

    return opener
