from packaging.requirements import Requirement

from tools.build_image_requirements import requirements
from tools.testbed import CHECKOUT


def test_the_image_gets_the_locked_run_time_packages_with_postgres_and_no_test_tool():
    lines = list(requirements((CHECKOUT / "poetry.lock").read_text()))
    pins = [Requirement(line.partition(" --hash=sha256:")[0]) for line in lines]
    installed = {pin.name for pin in pins if pin.marker is None or pin.marker.evaluate()}
    assert {"trio", "uv", "psycopg", "psycopg-binary"} <= installed and "pytest" not in installed
    assert all(" --hash=sha256:" in line for line in lines)
