import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def home():
    """Unlike `tmp_path`, a directory that the uids of a launched box can enter."""
    with tempfile.TemporaryDirectory(prefix="shield-") as name:
        Path(name).chmod(0o755)
        yield Path(name)
