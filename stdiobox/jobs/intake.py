"""The memory that jobs' messages may take. A job that has had its share is not read from."""

from collections.abc import Iterator
from contextlib import contextmanager

from stdiobox.budgets import KIB, MIB, Budget, Hold
from stdiobox.wire.unread import unread_budget

# Lines up to this size are bounded by the numbers of connections and calls alone.
SMALL_LINE_BYTES = 64 * KIB
MEDIUM_LINE_BYTES = MIB
MAX_MEDIUM_BYTES = 32 * MIB
MAX_LARGE_BYTES = 96 * MIB
MAX_LARGE_BYTES_A_JOB = 32 * MIB


class Intake:
    """For all jobs. Medium lines have a budget of their own, which a few huge ones cannot fill."""

    def __init__(self) -> None:
        self.medium = Budget(MAX_MEDIUM_BYTES)
        self.large = Budget(MAX_LARGE_BYTES, each=MAX_LARGE_BYTES_A_JOB)
        self.unread = unread_budget()

    def hold(self, job: str, size: int) -> Hold:
        """For a whole line, until it is answered."""
        budget = self.large if size > MEDIUM_LINE_BYTES else self.medium
        return Hold(budget, job, budget.counted(size) if size > SMALL_LINE_BYTES else 0)

    @contextmanager
    def room(self, job: str, max_line_bytes: int) -> Iterator["LineRoom"]:
        with Hold(self.medium, job) as medium, Hold(self.large, job) as large:
            yield LineRoom(medium, large, max_line_bytes)


class LineRoom:
    """For a connection's unfinished line. It takes all that the line may need, so two never deadlock."""

    def __init__(self, medium: Hold, large: Hold, max_line_bytes: int) -> None:
        self._steps = (
            (SMALL_LINE_BYTES, medium, MEDIUM_LINE_BYTES),
            (MEDIUM_LINE_BYTES, large, large.budget.counted(max_line_bytes)),
        )

    @property
    def is_empty(self) -> bool:
        return not any(hold.amount for _, hold, _ in self._steps)

    async def fit(self, size: int) -> bool:
        """Wait until a line that has this size so far may go on. True if that took more room."""
        grown = False
        for above, hold, amount in self._steps:
            if size <= above:
                hold.resize(0)
            elif not hold.amount:
                while not hold.budget.fits(hold.owner, amount):
                    await hold.budget.freed()
                hold.resize(amount)
                grown = True
        return grown
