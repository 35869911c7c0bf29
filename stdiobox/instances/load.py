"""The calls that are under way in the whole daemon, running or waiting, and whose they are."""

from collections import defaultdict
from typing import NoReturn

from stdiobox.budgets import KIB, MIB, Budget, Hold
from stdiobox.instances.turns import busy

MAX_CALL_BYTES = 256 * MIB
# The rest stays for the other providers when one provider's vendor hangs, and all its callers wait.
MAX_CALL_BYTES_A_PROVIDER = 224 * MIB
# The request, its arguments, and the line for the child.
COPIES = 3
# So there are at most 1,638 calls, which leaves connections for the probes and for whoever is refused.
LEAST_CALL_BYTES = 160 * KIB


class Load:
    """Both methods raise Refusal. An account may have more than one caller, so that a colleague has room."""

    def __init__(self) -> None:
        self._by_caller = Budget(MAX_CALL_BYTES)
        self._by_account: dict[str, Budget] = defaultdict(lambda: Budget(MAX_CALL_BYTES_A_PROVIDER, ratio=2))

    def of_caller(self, caller: str, size: int) -> Hold:
        budget = self._by_caller
        return _hold(budget, caller, size) or _refuse("You have" if budget.held(caller) else "The box has")

    def of_account(self, profile: str, size: int) -> Hold:
        budget = self._by_account[provider := profile.partition("/")[0]]
        return _hold(budget, profile, size) or _refuse(
            f"The account {profile} has" if budget.held(profile) else f"The provider {provider} has"
        )


def _hold(budget: Budget, owner: str, size: int) -> Hold | None:
    amount = LEAST_CALL_BYTES if COPIES * size < LEAST_CALL_BYTES else budget.counted(COPIES * size)
    return Hold(budget, owner, amount) if budget.fits(owner, amount) else None


def _refuse(who_has: str) -> NoReturn:
    raise busy(f"{who_has} too many calls under way, or too large ones, for another of this size.")
