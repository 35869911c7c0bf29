import pytest

from support.podman import build_image, open_podman


@pytest.fixture(scope="session")
def podman():
    """`podman("run", "--rm", …)` runs one command; `with podman.container(…)` keeps one running."""
    with open_podman() as engine:
        yield engine


@pytest.fixture(scope="session")
def image(podman):
    """The name of the image, built from the checkout as it is now."""
    return build_image(podman)


@pytest.fixture
def home(tmp_path):
    """To be mounted, and read by every uid."""
    tmp_path.chmod(0o755)
    return tmp_path
