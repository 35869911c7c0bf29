"""Times as the store and every answer write them: `YYYY-MM-DDTHH:MM:SSZ`."""

import calendar
import time
from functools import lru_cache

_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


def now() -> str:
    return _format(int(time.time()))


def stamp(epoch_seconds: float) -> str:
    return _format(int(epoch_seconds))


def epoch(text: str) -> int:
    return calendar.timegm(time.strptime(text, _FORMAT))


@lru_cache(maxsize=8)
def _format(second: int) -> str:
    return time.strftime(_FORMAT, time.gmtime(second))
