import json

import pytest

from support.box import BIN
from tools import interface

RELEASED = json.loads(interface.FIXTURE.read_text())


@pytest.fixture(scope="module")
def present():
    return interface.describe(BIN)


@pytest.mark.parametrize("part", ["commands", "settings", "tools", "codes", "metrics"])
def test_nothing_that_was_released_has_disappeared(present, part):
    assert len(RELEASED[part]) > 10
    assert sorted(set(RELEASED[part]) - set(present[part])) == []
