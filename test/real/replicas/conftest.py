import pytest

from stdiobox.secret import Secret
from stdiobox.settings import Settings
from support.stores import KEY
from tools import postgres


@pytest.fixture(scope="session")
def cluster():
    with postgres.cluster() as running:
        yield running


@pytest.fixture
def settings(cluster, tmp_path):
    return Settings(store_key=KEY, data_dir=tmp_path / "data", store_url=Secret(cluster.new_store()))
