import pytest

from support.desk import Desk, open_vendor


@pytest.fixture
def vendor():
    with open_vendor() as opened:
        yield opened


@pytest.fixture
def desk(tmp_path):
    with Desk(tmp_path) as opened:
        yield opened
