import shutil
import tempfile
from pathlib import Path

import pytest

from support.box import Box
from support.isolation import write_probe
from tools import testbed


@pytest.fixture(scope="session")
def system_bin():
    return testbed.system_box()


@pytest.fixture
def home():
    """Unlike pytest's own directories, this one can be entered by every uid."""
    path = Path(tempfile.mkdtemp(prefix="stdio-box-launch-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def launched(home, system_bin):
    """Makes a box that `launch` will start, with the probe as its child unless a provider is given."""

    def make(name="box", provider_dir=None, **env):
        if provider_dir is None:
            provider_dir, program = write_probe(home)
            env = {"BOX_DEBUG": "1", "BOX_CHILD_ARGV_OVERRIDE": program, **env}
        return Box(home / name, provider_dir=provider_dir, env=env, argv=["launch"], bin=system_bin)

    return make
