"""Accounts on their way in: a person's links, sign-ins at the vendor, and what waits to be confirmed.

No token, state or code is stored in the clear, and nothing here raises the revision.
"""

from dataclasses import asdict, astuple, dataclass

from stdiobox import stamps
from stdiobox.store.keys import Keys, Sealed
from stdiobox.store.sql import Row, Sql, marks

_LINK = "token_hash, seed, provider, owner, variant, expires_at, attempts"
_WAITING = "provider, owner, profile_id, code_hash, identity, expires_at, attempts, nonce, ciphertext, key_id"
_SIGN_IN = "state_hash, provider, link_hash, browser, expires_at, used, nonce, ciphertext, key_id"


@dataclass(frozen=True, slots=True)
class ConnectLink:
    """The token follows from `seed` and the store's key."""

    token_hash: str
    seed: str
    provider: str
    owner: str
    variant: str
    expires_at: str
    attempts: int = 0


@dataclass(frozen=True, slots=True, repr=False)
class WaitingAccount:
    """`body` is sealed in the store, and None where this key does not open it."""

    provider: str
    owner: str
    profile_id: str
    code_hash: str
    identity: str | None
    expires_at: str
    attempts: int
    body: bytes | None


@dataclass(frozen=True, slots=True, repr=False)
class SignIn:
    """A browser's trip to the vendor, from a person's link or an administrator's. `body` is sealed."""

    state_hash: str
    provider: str
    link_hash: str
    browser: str
    expires_at: str
    used: bool
    body: bytes


class ConnectLinkTable:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql

    def add(self, link: ConnectLink) -> None:
        self._sql.run("DELETE FROM connect_links WHERE expires_at <= ?", stamps.now())
        self._sql.insert("connect_links", **asdict(link))

    def get(self, provider: str, token_hash: str) -> ConnectLink | None:
        """None when unknown, expired or used up."""
        return next(iter(self._where("provider = ? AND token_hash = ?", provider, token_hash)), None)

    def open_for(self, provider: str, owner: str) -> list[ConnectLink]:
        """The newest first."""
        return self._where("provider = ? AND owner = ?", provider, owner)

    def count_of(self, owner: str) -> int:
        """With every provider."""
        return len(self._where("LOWER(owner) = LOWER(?)", owner))

    def count_attempt(self, token_hash: str) -> None:
        self._sql.run("UPDATE connect_links SET attempts = attempts + 1 WHERE token_hash = ?", token_hash)

    def delete_of(self, owner: str, provider: str | None = None) -> None:
        """In any letter case. A sign-in that began on one of them leads to nothing then."""
        statement = (
            "DELETE FROM connect_links WHERE provider = COALESCE(?, provider) AND LOWER(owner) = LOWER(?)"
        )
        self._sql.run(statement, provider, owner)

    def admit_step(self, owner: str, now: float, limit: int, window_seconds: float) -> bool:
        """Count a post or a sign-in at epoch `now`, unless this owner had `limit` within the window."""
        self._sql.run("DELETE FROM connect_steps WHERE at_ms <= ?", int((now - window_seconds) * 1000))
        if self._sql.value("SELECT COUNT(*) FROM connect_steps WHERE owner = ?", owner) >= limit:
            return False
        self._sql.insert("connect_steps", owner=owner, at_ms=int(now * 1000))
        return True

    def _where(self, condition: str, *parameters: object) -> list[ConnectLink]:
        statement = f"SELECT {_LINK} FROM connect_links WHERE expires_at > ? AND {condition}"
        rows = self._sql.rows(f"{statement} ORDER BY expires_at DESC", stamps.now(), *parameters)
        return [ConnectLink(*row) for row in rows]


class WaitingAccountTable:
    """One for a person and a provider. An expired one stays until its grant has been seen to."""

    def __init__(self, sql: Sql, keys: Keys) -> None:
        self._sql = sql
        self._keys = keys

    def put(self, waiting: WaitingAccount) -> None:
        *columns, body = astuple(waiting)
        values = [*columns, *astuple(self._keys.seal(body, _waiting_place(waiting.provider, waiting.owner)))]
        self.delete(waiting)
        self._sql.run(f"INSERT INTO waiting_accounts ({_WAITING}) VALUES ({marks(values)})", *values)

    def get(self, provider: str, owner: str) -> WaitingAccount | None:
        return next(iter(self._where("provider = ? AND owner = ?", provider, owner)), None)

    def with_code(self, provider: str, code_hash: str) -> WaitingAccount | None:
        return next(iter(self._where("provider = ? AND code_hash = ?", provider, code_hash)), None)

    def of(self, owner: str) -> list[WaitingAccount]:
        """With every provider, and in any letter case."""
        return self._where("LOWER(owner) = LOWER(?)", owner)

    def expired(self, provider: str) -> list[WaitingAccount]:
        return self._where("provider = ? AND expires_at <= ?", provider, stamps.now())

    def identities(self, provider: str, profile_id: str) -> list[str | None]:
        """Of what may still become that profile."""
        statement = (
            "SELECT identity FROM waiting_accounts WHERE provider = ? AND profile_id = ? AND expires_at > ?"
        )
        return [identity for (identity,) in self._sql.rows(statement, provider, profile_id, stamps.now())]

    def has_identity(self, provider: str, identity: str) -> bool:
        statement = "SELECT 1 FROM waiting_accounts WHERE provider = ? AND identity = ? AND expires_at > ?"
        return self._sql.row(statement, provider, identity, stamps.now()) is not None

    def count_attempt(self, waiting: WaitingAccount) -> None:
        statement = "UPDATE waiting_accounts SET attempts = attempts + 1 WHERE provider = ? AND owner = ?"
        self._sql.run(statement, waiting.provider, waiting.owner)

    def delete(self, waiting: WaitingAccount) -> None:
        statement = "DELETE FROM waiting_accounts WHERE provider = ? AND owner = ?"
        self._sql.run(statement, waiting.provider, waiting.owner)

    def _where(self, condition: str, *parameters: object) -> list[WaitingAccount]:
        rows = self._sql.rows(f"SELECT {_WAITING} FROM waiting_accounts WHERE {condition}", *parameters)
        return [self._opened(row) for row in rows]

    def _opened(self, row: Row) -> WaitingAccount:
        provider, owner, profile_id, code_hash, identity, expires_at, attempts, *sealed = row
        body = self._keys.open(Sealed(*sealed), _waiting_place(provider, owner))
        return WaitingAccount(provider, owner, profile_id, code_hash, identity, expires_at, attempts, body)


class SignInTable:
    def __init__(self, sql: Sql, keys: Keys) -> None:
        self._sql = sql
        self._keys = keys

    def add(self, sign_in: SignIn, most_a_link: int) -> None:
        """The link's oldest go, to make room."""
        self._sql.run("DELETE FROM sign_ins WHERE expires_at <= ?", stamps.now())
        link = sign_in.link_hash
        serial = (self._sql.value("SELECT MAX(serial) FROM sign_ins WHERE link_hash = ?", link) or 0) + 1
        self._sql.run("DELETE FROM sign_ins WHERE link_hash = ? AND serial <= ?", link, serial - most_a_link)
        *columns, used, body = astuple(sign_in)
        values = [*columns, int(used), *astuple(self._keys.seal(body, _sign_in_place(sign_in.state_hash)))]
        self._sql.run(
            f"INSERT INTO sign_ins (serial, {_SIGN_IN}) VALUES (?, {marks(values)})", serial, *values
        )

    def get(self, state_hash: str) -> SignIn | None:
        """Also one that is used. None when unknown or expired."""
        return self._newest("state_hash = ?", state_hash)

    def unused(self, link_hash: str, browser: str) -> SignIn | None:
        return self._newest("link_hash = ? AND browser = ? AND used = 0", link_hash, browser)

    def use(self, state_hash: str) -> bool:
        """True for exactly one caller."""
        return self._sql.run("UPDATE sign_ins SET used = 1 WHERE state_hash = ? AND used = 0", state_hash) > 0

    def _newest(self, condition: str, *parameters: object) -> SignIn | None:
        statement = f"SELECT {_SIGN_IN} FROM sign_ins WHERE expires_at > ? AND {condition}"
        row = self._sql.row(f"{statement} ORDER BY serial DESC LIMIT 1", stamps.now(), *parameters)
        if row is None:
            return None
        state_hash, provider, link_hash, browser, expires_at, used, *sealed = row
        body = self._keys.open(Sealed(*sealed), _sign_in_place(state_hash))
        return (
            SignIn(state_hash, provider, link_hash, browser, expires_at, bool(used), body) if body else None
        )


def _waiting_place(provider: str, owner: str) -> str:
    return f"{provider}|waiting|{owner}"


def _sign_in_place(state_hash: str) -> str:
    return f"sign-in|{state_hash}"
