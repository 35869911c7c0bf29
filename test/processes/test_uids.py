import os
import pwd

import pytest

from stdiobox.processes.root import process_table, uids


@pytest.fixture
def claim(tmp_path, monkeypatch):
    """Claims on a machine where nothing runs under these uids, whatever other tests are doing."""
    monkeypatch.setattr(process_table, "of_uids", lambda _uids: set())
    held = []

    def take(*avoid):
        held.append(uids.claim(avoid, str(tmp_path / "locks")))
        return held[-1].first

    yield take
    for each in held:
        os.close(each.lock)


def test_two_boxes_get_ranges_that_do_not_meet(claim):
    assert (claim(), claim()) == (20000, 20000 + uids.RANGE_SIZE)


def test_the_wrappers_own_uid_is_never_a_slot(claim):
    assert claim(20500) == 20000 + uids.RANGE_SIZE


def test_a_range_with_a_running_process_is_passed_over(claim, monkeypatch):
    monkeypatch.setattr(process_table, "of_uids", lambda ids: {1} if 20700 in ids else set())
    assert claim() == 20000 + uids.RANGE_SIZE


@pytest.mark.parametrize(("name", "first"), [("ann", 20000 + uids.RANGE_SIZE), ("box-slot-5", 20000)])
def test_a_range_with_a_person_in_it_is_passed_over(claim, monkeypatch, name, first):
    entry = pwd.struct_passwd((name, "x", 20005, 20005, "", "/", "/bin/sh"))
    monkeypatch.setattr(pwd, "getpwall", lambda: [entry])
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {20005: entry}[uid])
    assert claim() == first
