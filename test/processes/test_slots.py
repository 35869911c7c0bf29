import pytest

from stdiobox.processes import children
from stdiobox.processes.children import Slots
from stdiobox.processes.root import uids
from stdiobox.refusals import Refusal
from stdiobox.settings import SLOT_UIDS


def test_the_lowest_free_number_is_given_out_again():
    pool = Slots(3)
    with pool.claim() as first:
        with pool.claim() as second:
            assert (first.number, second.number) == (0, 1)
        with pool.claim() as third:
            assert third.number == 1
    assert pool.free == 3


def test_a_quarantined_slot_never_comes_back():
    pool = Slots(1)
    with pool.claim() as slot:
        slot.quarantine()
    with pytest.raises(Refusal, match="quarantined") as caught, pool.claim():
        pass
    assert caught.value.code == "instances_exhausted"


def test_the_settings_guard_files_against_the_very_uids_that_slots_can_have():
    assert range(uids.FIRST_UID, uids.END_UID) == SLOT_UIDS


def test_every_slot_has_a_uid_and_nothing_else_has():
    claimed = uids.UidRange(uids.FIRST_UID, lock=-1)
    assert [claimed.uid(number) for number in range(children.SLOT_COUNT)] == list(claimed.uids)
    for first, slot in [
        (20000, -1),
        (20000, children.SLOT_COUNT),
        (20000, -20000),
        (0, 0),
        (1000, 0),
        (65534, 0),
    ]:
        with pytest.raises(ValueError, match="not a slot"):
            uids.UidRange(first, lock=-1).uid(slot)
