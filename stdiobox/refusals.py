"""The one error that a person or a model is meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class Refusal(Exception):
    """`message` names the cause and `hint` the cure. `extra` joins them in the JSON form."""

    def __init__(self, code: str, message: str, hint: str = "", /, **extra: object) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint
        self.extra = extra

    def as_json(self) -> dict[str, object]:
        return {"code": self.code, "message": self.message, "hint": self.hint, **self.extra}


def invalid(message: str, hint: str) -> Refusal:
    return Refusal("invalid_argument", message, hint)


def sole_cause(error: BaseException) -> BaseException:
    """Look through the groups that nurseries wrap around a single exception."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


@contextmanager
def ungrouped() -> Iterator[None]:
    """Around a nursery, so that `except Refusal` works for whoever is outside it."""
    try:
        yield
    except ExceptionGroup as group:
        cause = sole_cause(group)
        raise cause from cause.__cause__
