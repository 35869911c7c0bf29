"""One-time links: issuing one, and saving the secrets that are typed on its form."""

import hmac
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal

import msgspec

from stdiobox import stamps
from stdiobox.accounts import fields
from stdiobox.accounts.checks import SKIPPED, Outcome, Verdict
from stdiobox.accounts.context import AccountStore, Actor, Change
from stdiobox.accounts.oauth.grant import Grant
from stdiobox.accounts.revocation import LostGrant
from stdiobox.accounts.waiting import Candidate
from stdiobox.budgets import AtOnce
from stdiobox.provider.descriptor import Field, Variant
from stdiobox.refusals import Refusal
from stdiobox.secret import Secret
from stdiobox.store.links import hash_token
from stdiobox.store.records import AuditOutcome, AuditRow, FormLink, Profile, ProfileState
from stdiobox.store.store import Transaction

TOKEN_BYTES = 32
MAX_ATTEMPTS = 5
# On the links of one person, or of one profile. Every preview of a link begins a sign-in.
MAX_STEPS = {"post": 20, "sign-in": 100}
STEP_WINDOW_SECONDS = 60
# A check can fail for a reason that has passed, and calls on such an account still run.
_SERVING = (ProfileState.READY, ProfileState.CHECK_FAILED)


class SubmitResult(Enum):
    SAVED = auto()
    # Accepted, and kept until the link's starter gives the code.
    WAITING = auto()
    REJECTED = auto()
    # Rejected for the last time: the link is used up.
    EXHAUSTED = auto()
    NOT_LIVE = auto()
    # These two save nothing and cost no attempt.
    VENDOR_IN_TROUBLE = auto()
    KEPT_OLD_SECRETS = auto()

    @property
    def ends_link(self) -> bool:
        return self.accepted or self is SubmitResult.EXHAUSTED

    @property
    def accepted(self) -> bool:
        return self in (SubmitResult.SAVED, SubmitResult.WAITING)


@dataclass(frozen=True, kw_only=True)
class LiveLink(ABC):
    """What the form shows. `public` is what will be saved, with whatever is typed."""

    token_hash: str
    expires_at: str
    attempts: int
    asked_by: str
    purpose: str
    profile_id: str
    profile: Profile | None
    variant: Variant
    public: Mapping[str, str]

    @property
    def owner(self) -> str | None:
        """The person whose own account this is to be."""
        return None

    @property
    def typed_fields(self) -> tuple[Field, ...]:
        return self.variant.secret_fields

    @abstractmethod
    def count_attempt(self, tx: Transaction) -> None: ...

    @abstractmethod
    def use_up(self, tx: Transaction) -> None: ...

    @abstractmethod
    def accept(self, change: Change, candidate: Candidate, browser: str) -> SubmitResult: ...


@dataclass(frozen=True, kw_only=True)
class _AdministratorsLink(LiveLink):
    """It is meant to be handed on, so whoever finishes it is taken at their word."""

    context: AccountStore
    profile: Profile

    def count_attempt(self, tx: Transaction) -> None:
        tx.links.count_attempt(self.token_hash)

    def use_up(self, tx: Transaction) -> None:
        tx.links.consume(self.token_hash)

    def accept(self, change: Change, candidate: Candidate, browser: str) -> SubmitResult:
        change.save(self.profile, candidate.values, candidate.verdict, candidate.grant)
        return SubmitResult.SAVED


@dataclass(frozen=True)
class Submission:
    """Saved values have the outcome OK or UNREACHABLE; `verdict.rejection(title)` words a rejection."""

    fate: SubmitResult
    verdict: Verdict = SKIPPED
    attempts_left: int = 0
    # Set in a receipt, which a box of several providers must show as the right one's.
    provider: str = ""


@dataclass(frozen=True, repr=False)
class _Post:
    token_hash: str
    browser: str
    typed: str
    unchecked: bool
    grant: Grant | None

    @property
    def key(self) -> str:
        """Of the receipt for these very values. The browser's own says how it used the link up."""
        return f"{self.browser}|{self.typed}"

    def repeated(self, tx: Transaction) -> Submission:
        """For a link that is not live. Back sends again whatever the browser sent on its way to the end."""
        ending = _receipt(tx, self.browser) if _receipt(tx, self.key) else None
        return ending or Submission(SubmitResult.NOT_LIVE)

    def was_rejected(self, tx: Transaction) -> bool:
        return (before := _receipt(tx, self.key)) is not None and before.fate is SubmitResult.REJECTED


class FormLinks:
    def __init__(
        self, context: AccountStore, persons_link: Callable[[Transaction, str], LiveLink | None]
    ) -> None:
        self._context = context
        self._persons_link = persons_link
        self._turns = AtOnce(1)

    @property
    def available(self) -> bool:
        return self._context.has_public_address

    def issue(self, change: Change, profile: Profile, parked: Mapping[str, str]) -> dict[str, Any]:
        """Replace the profile's link. `parked` fields take effect only when the form is saved."""
        settings = self._context.settings
        token = secrets.token_urlsafe(TOKEN_BYTES)
        link = FormLink(
            token_hash=hash_token(token),
            profile_id=profile.id,
            purpose="rotate" if profile.version else "create",
            pending_public_fields=parked or None,
            expires_at=stamps.stamp(time.time() + settings.form_ttl_seconds),
            created_by=change.actor.sub,
        )
        change.tx.links.put(link)
        self._context.counters.forms_issued_total += 1
        afterwards = (
            "creds_check" if change.tx.bindings.of_profile(profile.id) else "creds_check and creds_bind"
        )
        return {
            "profile": profile.id,
            "state": profile.state.value,
            "form_url": f"{settings.public_base_url}/creds/{token}",
            "expires_at": link.expires_at,
            "secret_fields": [field.name for field in self._context.variant_of(profile).secret_fields],
            "next": "Give form_url to the owner of the account, who types the secrets there and never in the "
            f"chat. The link works once. When they have saved, call {afterwards}.",
        }

    async def find(self, token: str) -> LiveLink | None:
        """None for a link that is unknown, expired or used up. Looking does not use it up."""
        return await self._context.read(lambda tx: self._live(tx, hash_token(token)))

    async def ending(self, browser: str) -> Submission | None:
        """How this browser used its link up, if it did."""
        last = await self._context.read(lambda tx: _receipt(tx, browser))
        return last if last and last.provider == self._context.provider.name else None

    async def admit(self, live: LiveLink, step: Literal["post", "sign-in"]) -> bool:
        """Count a step against the share of this link's profile alone."""
        return await self._context.write(
            lambda tx: tx.connect_links.admit_step(
                f"{live.profile_id}|{step}", time.time(), MAX_STEPS[step], STEP_WINDOW_SECONDS
            )
        )

    async def submit(
        self,
        token: str,
        typed: Mapping[str, Secret],
        browser: str = "",
        *,
        unchecked: bool = False,
        grant: Grant | None = None,
    ) -> Submission:
        """Check the secrets, then save them and use the link up in one transaction.

        `browser` is a secret that names one browser on one link: its repeated post gets the same answer.
        `unchecked` lets secrets that could not be checked replace working ones. `grant` fills its own field.
        Raises `invalid_argument` or `missing_fields`, and counts no attempt, for values that no field takes.
        """
        post = _Post(
            hash_token(token),
            browser,
            self._digest(browser, {**typed, **(grant.secrets if grant else {})}),
            unchecked,
            grant,
        )
        # The store alone decides who saves. Taking turns spares the vendor the checks of the losers.
        async with self._turns.of(post.token_hash):
            live = await self.find(token)
            if live is None:
                return await self._context.read(post.repeated)
            verdict = await self._context.try_out(live.profile_id, _values(live, typed, grant))

            def write(change: Change) -> Submission:
                settled = self._settle(change, post, typed, verdict)
                if grant and not (settled.fate.accepted and change.rows):
                    change.lost.append(LostGrant(live.profile_id, grant, verdict.identity))
                return settled

            actor = Actor(live.asked_by)
            submission = await self._context.change(actor, write)
        self._context.counters.forms_submitted_total += actor.audited and submission.fate.accepted
        return submission

    def _digest(self, browser: str, typed: Mapping[str, Secret]) -> str:
        text = json.dumps([browser, {name: each.reveal() for name, each in typed.items()}], sort_keys=True)
        return hmac.digest(self._context.store.keys.form_csrf, text.encode(), "sha256").hex()

    def _settle(
        self, change: Change, post: _Post, typed: Mapping[str, Secret], verdict: Verdict
    ) -> Submission:
        live = self._live(change.tx, post.token_hash)
        if live is None:
            return post.repeated(change.tx)
        serves = live.profile is not None and live.profile.state in _SERVING
        if verdict.worst.vendor_in_trouble:
            submission = Submission(SubmitResult.VENDOR_IN_TROUBLE, verdict)
        elif verdict.outcome is Outcome.UNREACHABLE and serves and not post.unchecked:
            submission = Submission(SubmitResult.KEPT_OLD_SECRETS, verdict)
        elif verdict.outcome is Outcome.REJECTED:
            submission = self._reject(change, post, live, verdict)
        else:
            # Read again, because a field that names no address may have changed during the check.
            candidate = Candidate(_values(live, typed, post.grant), verdict, post.grant)
            submission = Submission(live.accept(change, candidate, post.browser), verdict)
            change.rows.append(_row(live, "saved", verdict))
        if submission.fate.ends_link:
            live.use_up(change.tx)
        if post.browser:
            self._keep_receipts(change.tx, post, submission)
        return submission

    def _keep_receipts(self, tx: Transaction, post: _Post, submission: Submission) -> None:
        until = stamps.stamp(time.time() + self._context.settings.form_ttl_seconds)
        receipt = msgspec.json.encode(replace(submission, provider=self._context.provider.name)).decode()
        if not post.was_rejected(tx):
            tx.links.put_receipt(post.key, post.typed, receipt, until)
        if submission.fate.ends_link:
            tx.links.put_receipt(post.browser, post.typed, receipt, until)

    def _reject(self, change: Change, post: _Post, live: LiveLink, verdict: Verdict) -> Submission:
        attempts = live.attempts
        if not post.was_rejected(change.tx):
            live.count_attempt(change.tx)
            attempts += 1
            change.rows.append(_row(live, "rejected", verdict))
        left = MAX_ATTEMPTS - attempts
        return Submission(SubmitResult.REJECTED if left > 0 else SubmitResult.EXHAUSTED, verdict, left)

    def _live(self, tx: Transaction, token_hash: str) -> LiveLink | None:
        provider = self._context.provider
        if (link := tx.links.live(token_hash)) is None:
            return self._persons_link(tx, token_hash)
        profile = tx.profiles.get(link.profile_id)
        variant = provider.variant(profile.variant) if profile and profile.provider == provider.name else None
        # An older release, which knows no owners, may have made a link for a personal profile.
        if profile is None or variant is None or profile.owner is not None:
            return None
        return _AdministratorsLink(
            token_hash=token_hash,
            expires_at=link.expires_at,
            attempts=link.attempts,
            asked_by=link.created_by,
            purpose=link.purpose,
            profile_id=profile.id,
            profile=profile,
            variant=variant,
            public={**profile.public_fields, **(link.pending_public_fields or {})},
            context=self._context,
        )


def form_unavailable(profile_id: str) -> Refusal:
    return Refusal(
        "form_unavailable",
        f"This box has no public address yet, so there is no form for the secrets of {profile_id}.",
        f"The profile is kept. An operator enters them with credsctl profile import {profile_id}.",
        profile=profile_id,
    )


def _receipt(tx: Transaction, key: str) -> Submission | None:
    row = tx.links.receipt(key)
    return msgspec.json.decode(row[1], type=Submission) if row else None


def _values(live: LiveLink, typed: Mapping[str, Secret], grant: Grant | None) -> fields.Values:
    granted = grant.secrets if grant else {}
    wanted = [field for field in live.typed_fields if field.name not in granted]
    fields.require(live.variant, wanted, typed)
    entered = {field: fields.checked(field, typed[field.name].reveal()) for field in wanted}
    public = {field.name: text for field, text in entered.items() if not field.secret}
    secret = {field.name: Secret(text) for field, text in entered.items() if field.secret}
    return fields.Values(live.variant, {**live.public, **public}, secret | granted)


def _row(live: LiveLink, outcome: AuditOutcome, verdict: Verdict) -> AuditRow:
    # Whoever types is anonymous, so the row names who asked for the link.
    detail = {
        "purpose": live.purpose,
        "check": verdict.outcome,
        "http_status": verdict.worst.http_status,
    }
    code = "check_failed" if outcome == "rejected" else None
    return AuditRow("form", outcome, live.asked_by, profile_id=live.profile_id, code=code, detail=detail)
