"""One-time links: issuing one, and saving the secrets that are typed on its form."""

import hmac
import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import trio

from stdiobox import stamps
from stdiobox.accounts import fields
from stdiobox.accounts.checks import SKIPPED, Outcome, Verdict
from stdiobox.accounts.context import AccountStore, Actor, Change
from stdiobox.provider.descriptor import Variant
from stdiobox.refusals import Refusal
from stdiobox.secret import Secret
from stdiobox.settings import PENDING_BASE_URL
from stdiobox.store.links import hash_token
from stdiobox.store.records import AuditOutcome, AuditRow, FormLink, Profile, ProfileState
from stdiobox.store.store import Transaction

TOKEN_BYTES = 32
MAX_ATTEMPTS = 5


@dataclass(frozen=True)
class LiveLink:
    """What the form shows. `public` is what will be saved: it includes the changes parked on the link."""

    link: FormLink
    profile: Profile
    variant: Variant
    public: Mapping[str, str]


class SubmitResult(Enum):
    SAVED = auto()
    REJECTED = auto()
    # Rejected for the last time: the link is used up.
    EXHAUSTED = auto()
    NOT_LIVE = auto()
    # These two save nothing and cost no attempt.
    VENDOR_IN_TROUBLE = auto()
    KEPT_OLD_SECRETS = auto()

    @property
    def ends_link(self) -> bool:
        return self in (SubmitResult.SAVED, SubmitResult.EXHAUSTED)


@dataclass(frozen=True)
class Submission:
    """Saved values have the outcome OK or UNREACHABLE; `verdict.rejection(title)` words a rejection."""

    fate: SubmitResult
    verdict: Verdict = SKIPPED
    attempts_left: int = 0


@dataclass(frozen=True, repr=False)
class _Post:
    token_hash: str
    browser: str
    typed: str
    unchecked: bool

    def repeated(self, tx: Transaction) -> Submission:
        """For a link that is not live."""
        last = _receipt(tx, self.browser, self.typed)
        return last if last and last.fate.ends_link else Submission(SubmitResult.NOT_LIVE)


class FormLinks:
    def __init__(self, context: AccountStore) -> None:
        self._context = context
        self._turns: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    @property
    def available(self) -> bool:
        return self._context.settings.public_base_url not in ("", PENDING_BASE_URL)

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
        return last if last and last.fate.ends_link else None

    async def submit(
        self, token: str, typed: Mapping[str, Secret], browser: str = "", *, unchecked: bool = False
    ) -> Submission:
        """Check the secrets, then save them and use the link up in one transaction.

        `browser` is a secret that names one browser on one link: its repeated post gets the same answer.
        `unchecked` lets secrets that could not be checked replace working ones.
        Raises `invalid_argument` or `missing_fields`, and counts no attempt, for values that no field takes.
        """
        post = _Post(hash_token(token), browser, self._digest(browser, typed), unchecked)
        # The store alone decides who saves. Taking turns spares the vendor the checks of the losers.
        async with self._turns.setdefault(post.token_hash, trio.Lock()):
            live = await self.find(token)
            if live is None:
                return await self._context.read(post.repeated)
            values = _values(live, typed)
            verdict = await self._context.try_out(live.profile.id, values)
            actor = Actor(live.link.created_by)
            submission = await self._context.change(
                actor, lambda change: self._settle(change, post, values, verdict)
            )
        self._context.counters.forms_submitted_total += (
            actor.audited and submission.fate is SubmitResult.SAVED
        )
        return submission

    def _digest(self, browser: str, typed: Mapping[str, Secret]) -> str:
        text = json.dumps([browser, {name: each.reveal() for name, each in typed.items()}], sort_keys=True)
        return hmac.digest(self._context.store.keys.form_csrf, text.encode(), "sha256").hex()

    def _settle(self, change: Change, post: _Post, values: fields.Values, verdict: Verdict) -> Submission:
        live = self._live(change.tx, post.token_hash)
        if live is None:
            return post.repeated(change.tx)
        if verdict.worst.vendor_in_trouble:
            return Submission(SubmitResult.VENDOR_IN_TROUBLE, verdict)
        works = live.profile.state is ProfileState.READY
        if verdict.outcome is Outcome.UNREACHABLE and works and not post.unchecked:
            return Submission(SubmitResult.KEPT_OLD_SECRETS, verdict)
        if verdict.outcome is Outcome.REJECTED:
            submission = self._reject(change, post, live, verdict)
        else:
            # Read again, because a field that names no address may have changed during the check.
            change.save(live.profile, replace(values, public=live.public), verdict)
            change.rows.append(_row(live, "saved", verdict))
            submission = Submission(SubmitResult.SAVED, verdict)
        if submission.fate.ends_link:
            change.tx.links.consume(post.token_hash)
        if post.browser:
            until = stamps.stamp(time.time() + self._context.settings.form_ttl_seconds)
            change.tx.links.put_receipt(
                post.browser, post.typed, msgspec.json.encode(submission).decode(), until
            )
        return submission

    def _reject(self, change: Change, post: _Post, live: LiveLink, verdict: Verdict) -> Submission:
        attempts = live.link.attempts
        if _receipt(change.tx, post.browser, post.typed) is None:
            attempts = change.tx.links.count_attempt(post.token_hash)
            change.rows.append(_row(live, "rejected", verdict))
        left = MAX_ATTEMPTS - attempts
        return Submission(SubmitResult.REJECTED if left > 0 else SubmitResult.EXHAUSTED, verdict, left)

    def _live(self, tx: Transaction, token_hash: str) -> LiveLink | None:
        provider = self._context.provider
        link = tx.links.live(token_hash)
        profile = tx.profiles.get(link.profile_id) if link else None
        variant = provider.variant(profile.variant) if profile and profile.provider == provider.name else None
        if link is None or profile is None or variant is None:
            return None
        return LiveLink(
            link, profile, variant, {**profile.public_fields, **(link.pending_public_fields or {})}
        )


def form_unavailable(profile_id: str) -> Refusal:
    return Refusal(
        "form_unavailable",
        f"This box has no public address yet, so there is no form for the secrets of {profile_id}.",
        f"The profile is kept. An operator enters them with credsctl profile import {profile_id}.",
        profile=profile_id,
    )


def _receipt(tx: Transaction, browser: str, typed: str | None = None) -> Submission | None:
    row = tx.links.receipt(browser)
    return msgspec.json.decode(row[1], type=Submission) if row and typed in (None, row[0]) else None


def _values(live: LiveLink, typed: Mapping[str, Secret]) -> fields.Values:
    wanted = live.variant.secret_fields
    fields.require(live.variant, wanted, typed)
    entered = {field.name: Secret(fields.checked(field, typed[field.name].reveal())) for field in wanted}
    return fields.Values(live.variant, live.public, entered)


def _row(live: LiveLink, outcome: AuditOutcome, verdict: Verdict) -> AuditRow:
    # Whoever types is anonymous, so the row names who asked for the link.
    detail = {
        "purpose": live.link.purpose,
        "check": verdict.outcome,
        "http_status": verdict.worst.http_status,
    }
    code = "check_failed" if outcome == "rejected" else None
    return AuditRow(
        "form", outcome, live.link.created_by, profile_id=live.profile.id, code=code, detail=detail
    )
