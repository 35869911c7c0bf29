import pytest

from support.fake_oauth import FakeOAuth
from support.oauth_desk import OAuthDesk


@pytest.fixture
def server():
    with FakeOAuth() as running:
        yield running


@pytest.fixture
def desk(tmp_path, server):
    with OAuthDesk(tmp_path, server) as opened:
        yield opened
