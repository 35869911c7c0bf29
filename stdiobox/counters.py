"""What the box has counted since it started: the source of the status row and the metrics."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Counters:
    # By outcome, and by code. Refusals include those made before a valid identity, which have no audit row.
    calls_total: Counter[str] = field(default_factory=lambda: Counter(ok=0, error=0, refused=0))
    refusals_total: Counter[str] = field(default_factory=Counter)
    instance_starts_total: int = 0
    instance_crashes_total: int = 0
    instance_evictions_total: int = 0
    spare_starts_total: int = 0
    spare_claims_total: int = 0
    spare_failures_total: int = 0
    stderr_suppressed_total: int = 0
    forms_issued_total: int = 0
    forms_submitted_total: int = 0

    @classmethod
    def total(cls, parts: Iterable["Counters"]) -> "Counters":
        whole = cls()
        for name, value in (pair for part in parts for pair in vars(part).items()):
            if isinstance(value, Counter):
                getattr(whole, name).update(value)
            else:
                setattr(whole, name, getattr(whole, name) + value)
        return whole

    def count_call(self, outcome: str, code: str | None) -> None:
        self.calls_total[outcome] += 1
        if outcome == "refused":
            self.refusals_total[code or ""] += 1
