"""The time by which things are forgotten: the wall clock, but slow to believe a jump ahead."""

import math
import time

import trio

# Longer than an assertion lives, so that what was spent before a jump has expired when the jump is believed.
DOUBT_SECONDS = 600


class SteadyClock:
    """Runs by the monotonic clock for DOUBT_SECONDS to twice that after a jump ahead. Ask it often."""

    def __init__(self) -> None:
        # The wall clock's smallest lead over the monotonic one, in this period and in the last.
        self._lead = self._last_lead = math.inf
        self._period_ends = -math.inf
        self.now()

    def now(self) -> float:
        monotonic = trio.current_time()
        if monotonic >= self._period_ends:
            self._last_lead, self._lead, self._period_ends = self._lead, math.inf, monotonic + DOUBT_SECONDS
        self._lead = min(self._lead, time.time() - monotonic)
        return monotonic + min(self._lead, self._last_lead)
