from functools import partial

import trio

from stdiobox.tasks import background
from stdiobox.wire.direct import Alarms


async def test_each_rings_once_at_its_own_time_unless_it_is_cleared(autojump_clock):
    alarms, rung = Alarms(), []

    def ring(name):
        rung.append((name, trio.current_time()))

    late, early, cleared, moved, later = (partial(ring, name) for name in "abcde")
    alarms.set(late, 30)
    async with background(alarms.run):
        await trio.sleep(1)
        for each, deadline in ((early, 10), (cleared, 5), (moved, 2), (moved, 20)):
            alarms.set(each, deadline)
        assert alarms.clear(cleared)
        await trio.sleep(100)
        alarms.set(later, 200)
        await trio.sleep(1000)
    assert rung == [("b", 10), ("d", 20), ("a", 30), ("e", 200)]
    assert not alarms.clear(late)
