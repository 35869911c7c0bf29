"""The calls that are under way in the whole daemon, running or waiting, and whose they are."""

from collections import defaultdict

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
        return _hold(self._by_caller, caller, size, "You have", "The box has")

    def of_account(self, profile: str, size: int) -> Hold:
        provider = profile.partition("/")[0]
        budget = self._by_account[provider]
        return _hold(budget, profile, size, f"The account {profile} has", f"The provider {provider} has")


def _hold(budget: Budget, owner: str, size: int, owner_has: str, whole_has: str) -> Hold:
    amount = budget.counted(max(COPIES * size, LEAST_CALL_BYTES))
    if budget.fits(owner, amount):
        return Hold(budget, owner, amount)
    who_has = owner_has if budget.held(owner) else whole_has
    raise busy(f"{who_has} too many calls under way, or too large ones, for another of this size.")
