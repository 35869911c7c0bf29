"""The two ways in which an assertion cannot be spent."""

from stdiobox.refusals import Refusal

# The door's assertions last 240 s, and 30 s of clock skew are allowed.
USUAL_MEMORY_SECONDS = 270


def replayed() -> Refusal:
    return Refusal(
        "identity_rejected",
        "The identity assertion was already used: each jti pays for one call, and this is a replay.",
        "The door signs a new assertion for every call. If a proxy sent this request twice, "
        "the first may have run.",
    )


def memory_full(limit: int) -> Refusal:
    return Refusal(
        "identity_rejected",
        f"The replay memory is full: it holds {limit} assertions, which is {limit // USUAL_MEMORY_SECONDS} "
        f"calls a second when each is remembered for {USUAL_MEMORY_SECONDS} s.",
        "Try again shortly. An administrator can raise BOX_REPLAY_MAX_ENTRIES.",
        retryable=True,
    )
