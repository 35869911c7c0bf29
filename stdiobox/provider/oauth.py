"""The `oauth` entries of box.yaml: how a sign-in at the vendor fills a secret field."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

ClientAuth = Literal["basic", "body"]

ADDRESS_KEYS = ("issuer", "authorize_url", "token_url", "revoke_url")


@dataclass(frozen=True)
class OAuthDialect:
    """Where a vendor differs from plain OAuth. Each attribute is a key of an entry."""

    authorize_params: Mapping[str, str] = field(default_factory=dict)
    pkce: bool = True
    # None leaves the choice to the server's metadata.
    client_auth: ClientAuth | None = None
    token_body: Literal["form", "json"] = "form"
    scope_separator: str = " "
    # The dotted path of the object that holds the tokens in the reply to a code.
    token_path: str = ""
    scope_on_refresh: bool = True
    send_resource: bool = True
    # More error codes by which the vendor says that a refresh token is dead.
    final_errors: tuple[str, ...] = ()


@dataclass(frozen=True)
class OAuthEntry:
    """A sign-in fills the secret `field` of `variant`. The addresses are templates."""

    variant: str
    field: str
    issuer: str = ""
    authorize_url: str = ""
    token_url: str = ""
    revoke_url: str = ""
    # A remote server's URL. Where no other address is given, it names its own issuer.
    resource: str = ""
    scopes: tuple[str, ...] = ()
    dialect: OAuthDialect = OAuthDialect()

    @property
    def addresses(self) -> list[str]:
        return [address for key in (*ADDRESS_KEYS, "resource") if (address := getattr(self, key))]
