import pytest

from support.desk import open_vendor


@pytest.fixture
def vendor():
    with open_vendor() as opened:
        yield opened
