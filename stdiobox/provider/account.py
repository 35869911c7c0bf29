"""One profile's values, opened: all that an instance needs to know about it."""

from collections.abc import Mapping
from dataclasses import dataclass

from stdiobox.provider.descriptor import Variant
from stdiobox.secret import Secret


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

    def values(self) -> dict[str, str]:
        """The variant's fields in the descriptor's order, secrets revealed."""
        known = {**self.public, **{name: secret.reveal() for name, secret in self.secrets.items()}}
        return {field.name: known[field.name] for field in self.variant.fields if field.name in known}
