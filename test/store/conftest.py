import pytest

from stdiobox.settings import Settings
from support.stores import KEY


@pytest.fixture
def settings(tmp_path):
    return Settings(store_key=KEY, data_dir=tmp_path / "data")
