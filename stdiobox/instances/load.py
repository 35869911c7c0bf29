"""The calls that are under way in the whole daemon, running or waiting, and whose they are."""

from stdiobox.budgets import KIB, MIB, Budget, Hold
from stdiobox.instances.turns import busy

MAX_CALL_BYTES = 256 * MIB
# The request, its arguments, and the line for the child.
COPIES = 3
# So there are at most 1,638 calls, which leaves connections for the probes and for whoever is refused.
LEAST_CALL_BYTES = 160 * KIB


class Load:
    """Both methods raise Refusal. An account may have more than one caller, so that a colleague has room."""

    def __init__(self) -> None:
        self._by_caller = Budget(MAX_CALL_BYTES)
        self._by_account = Budget(MAX_CALL_BYTES, ratio=2)

    def of_caller(self, caller: str, size: int) -> Hold:
        return _hold(self._by_caller, caller, size, "You have")

    def of_account(self, profile: str, size: int) -> Hold:
        return _hold(self._by_account, profile, size, f"The account {profile} has")


def _hold(budget: Budget, owner: str, size: int, who_has: str) -> Hold:
    amount = budget.counted(max(COPIES * size, LEAST_CALL_BYTES))
    if budget.fits(owner, amount):
        return Hold(budget, owner, amount)
    who_has = who_has if budget.held(owner) else "The box has"
    raise busy(f"{who_has} too many calls under way, or too large ones, for another of this size.")
