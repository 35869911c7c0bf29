"""Which fault a person gets to read."""

import pytest
import trio

from stdiobox.accounts.routing import Caller
from stdiobox.refusals import Refusal, unwrap
from stdiobox.tasks import background

REFUSAL, BUG, BROKEN, STOP = Refusal("instance_busy", "Busy."), KeyError(), OSError(), KeyboardInterrupt()


@pytest.mark.parametrize(
    ("faults", "gravest"),
    [
        ([REFUSAL], REFUSAL),
        ([REFUSAL, BUG], BUG),
        ([BROKEN, ExceptionGroup("", [REFUSAL, BUG])], BUG),
        ([BROKEN, REFUSAL], BROKEN),
        ([BUG, STOP], STOP),
    ],
)
def test_an_expected_fault_hides_no_other(faults, gravest):
    assert unwrap(BaseExceptionGroup("", faults), OSError) is gravest


async def test_a_bug_in_the_clean_up_after_a_refusal_is_not_lost():
    async def tidy_up():
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError

    with pytest.raises(KeyError):
        async with background(tidy_up):
            raise Refusal("instance_busy", "Busy.")


async def test_a_refusal_beside_a_cancellation_leaves_as_itself():
    with trio.CancelScope() as scope, pytest.raises(Refusal):
        async with background(trio.sleep_forever):
            scope.cancel()
            raise Refusal("instance_busy", "Busy.")
    assert not scope.cancelled_caught


def test_only_a_command_that_has_the_option_is_told_of_it():
    for parse, names_it in (Caller.parse, False), (Caller.from_options, True):
        with pytest.raises(Refusal) as raised:
            parse("ann @example.com", ())
        assert ("--as" in raised.value.hint) is names_it
