"""Verifying the door's signed identity.

The one accepted algorithm is an HMAC, so `hmac` checks the signature and msgspec the claims with their
types. `jwt.decode` would add a tenth to each call and 4 MiB to the daemon; a test holds it to our verdicts.
"""

import binascii
import hmac
from functools import lru_cache
from typing import Annotated, Literal

import msgspec

from stdiobox.accounts.routing import Caller
from stdiobox.calls import Assertion
from stdiobox.refusals import Refusal
from stdiobox.secret import Secret
from stdiobox.settings import Settings

HEADER = "x-keystone-identity"
TOKEN_TYPE = "keystone-identity+jwt"
CLOCK_SKEW_SECONDS = 30

_FROM_URL_SAFE = bytes.maketrans(b"-_+/=", b"+/!!!")
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=512)]
# Up to the year 9999, the last that a stamp can hold.
_Time = Annotated[float, msgspec.Meta(ge=0, le=253_402_000_000)]


class _Header(msgspec.Struct):
    alg: Literal["HS256"]
    typ: str
    crit: None = None


class _Claims(msgspec.Struct, gc=False):
    aud: str | list[str]
    sub: _Name
    iat: _Time
    exp: _Time
    jti: _Name
    mcp_target: str
    nbf: _Time = 0
    iss: str | None = None
    sub_type: Literal["human", "service"] = "human"
    roles: tuple[str, ...] = ()
    rbac: Literal["enforce", "observe", "off"] = "off"
    rbac_decision: Literal["allow", "deny"] | None = None
    mcp_method: str = "tools/call"


_decode_claims = msgspec.json.Decoder(_Claims).decode


class Verifier:
    def __init__(self, settings: Settings) -> None:
        secrets = (settings.identity_secret, settings.identity_secret_previous)
        self._keyed = [hmac.new(secret.reveal().encode(), digestmod="sha256") for secret in secrets if secret]
        self._audience = settings.identity_audience
        self._issuer = settings.identity_issuer

    def verify(self, token: str | None, tool: str, now: float) -> tuple[Caller, Assertion]:
        """Raises Refusal. Whether the assertion was spent before is the call path's question."""
        if not token:
            raise _rejected("is missing", "Call through the Keystone door, with signed assertions turned on.")
        claims = self._signed_claims(token)
        if self._audience not in ([claims.aud] if isinstance(claims.aud, str) else claims.aud):
            raise _rejected(
                "is for another audience", "BOX_IDENTITY_AUDIENCE must be the door's name for this box."
            )
        if self._issuer and claims.iss != self._issuer:
            raise _rejected("is from another issuer", "BOX_IDENTITY_ISSUER must be the door's base URL.")
        if claims.exp + CLOCK_SKEW_SECONDS <= now:
            raise _rejected("has expired", "Call again. If it goes on, compare the clocks of door and box.")
        if max(claims.iat, claims.nbf) - CLOCK_SKEW_SECONDS > now:
            raise _rejected("is not valid yet", "Compare the clocks of door and box.")
        if claims.mcp_method != "tools/call" or claims.mcp_target != tool:
            raise _rejected("was signed for another method or tool", "Each call needs its own; call again.")
        if claims.rbac_decision == "deny":
            raise _rejected(
                "says that the door's policy denies this call", "Ask for a role that allows the tool."
            )
        if not (claims.sub + claims.jti).isprintable():
            raise _rejected("has a control character in sub or jti", "Tell the door's operator.")
        caller = Caller(claims.sub.lower(), claims.sub_type, claims.roles, claims.rbac)
        return caller, Assertion(Secret(token), claims.jti, claims.exp + CLOCK_SKEW_SECONDS)

    def _signed_claims(self, token: str) -> _Claims:
        signed, _, signature = token.encode().rpartition(b".")
        header, _, payload = signed.partition(b".")
        try:
            digest, claims = _unbase64(signature), _unbase64(payload)
        except ValueError:
            raise _rejected("is not a JWT", "Call through the Keystone door.") from None
        if not self._is_signature(digest, signed):
            raise _rejected(
                "has a wrong signature", "BOX_IDENTITY_SECRET must be the door's secret for this box."
            )
        if not _is_identity_header(header):
            raise _rejected(f"is not an HS256 token of type {TOKEN_TYPE}", "Call through the Keystone door.")
        try:
            return _decode_claims(claims)
        except (ValueError, RecursionError) as error:
            raise _rejected(f"has a bad claim ({str(error)[:120]})", "Tell the door's operator.") from None

    def _is_signature(self, digest: bytes, signed: bytes) -> bool:
        for keyed in self._keyed:
            mac = keyed.copy()
            mac.update(signed)
            if hmac.compare_digest(mac.digest(), digest):
                return True
        return False


def _unbase64(segment: bytes) -> bytes:
    return binascii.a2b_base64(
        segment.translate(_FROM_URL_SAFE) + b"=" * (-len(segment) % 4), strict_mode=True
    )


@lru_cache(maxsize=4)
def _is_identity_header(segment: bytes) -> bool:
    try:
        return msgspec.json.decode(_unbase64(segment), type=_Header).typ == TOKEN_TYPE
    except (ValueError, RecursionError):
        return False


def _rejected(fault: str, hint: str) -> Refusal:
    return Refusal("identity_rejected", f"The signed identity (X-Keystone-Identity) {fault}.", hint)
