"""One profile's values, opened: all that an instance needs to know about it."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from stdiobox.masking import Mask
from stdiobox.provider.descriptor import Variant
from stdiobox.secret import Secret

# A replaced token may still be valid, and be quoted in a reply that was under way.
REPLACED_SECRETS_KEPT = 8


class Keyring:
    """The one list of an account's secrets: those that it has now, and those that they replaced."""

    def __init__(self, secrets: Mapping[str, Secret]) -> None:
        self._present = dict(secrets)
        self._replaced: deque[tuple[str, Secret]] = deque(maxlen=REPLACED_SECRETS_KEPT)
        self._masks: WeakKeyDictionary[Mask, tuple[str, ...]] = WeakKeyDictionary()

    async def current(self, field: str) -> Secret:
        """What goes into a request now. Ask for each request: the answer may change while a child runs."""
        return self._present[field]

    def replace(self, field: str, secret: Secret) -> None:
        """Every mask and scrubber of this keyring knows the new value at once."""
        self._replaced.append((field, self._present[field]))
        self._present[field] = secret
        for mask, also in self._masks.items():
            mask.reset([*also, *self._values()])

    def revealed(self) -> list[tuple[str, str]]:
        """Each field with each value that it has had."""
        return [(field, secret.reveal()) for field, secret in (*self._present.items(), *self._replaced)]

    def mask(self, *also: str) -> Mask:
        self._masks[mask := Mask([*also, *self._values()])] = also
        return mask

    def _values(self) -> list[str]:
        return [value for _, value in self.revealed()]


@dataclass(frozen=True)
class Account:
    profile: str
    # Differs after every save, and for a profile that was deleted and created again.
    edition: str
    # The store's revision when this was read; it tells which of two editions is the newer.
    revision: int
    variant: Variant
    public: Mapping[str, str]
    secrets: Mapping[str, Secret]

    @cached_property
    def keyring(self) -> Keyring:
        return Keyring(self.secrets)

    def revealed(self) -> dict[str, str]:
        """The variant's fields in the descriptor's order, secrets revealed."""
        known = {**self.public, **{name: secret.reveal() for name, secret in self.secrets.items()}}
        return {field.name: known[field.name] for field in self.variant.fields if field.name in known}
