"""`/creds/<token>`: where the owner of an account types its secrets. The token is never logged."""

import time
from dataclasses import dataclass

from stdiobox import logs, stamps
from stdiobox.accounts import fields
from stdiobox.accounts.checks import Outcome, Verdict
from stdiobox.accounts.form_links import Submission, SubmitResult
from stdiobox.accounts.operations import Accounts
from stdiobox.front.form import page
from stdiobox.front.form.page import Entry, Problem, Tone
from stdiobox.front.form.rules import FormRules, Unacceptable, checked
from stdiobox.refusals import Refusal
from stdiobox.secret import Secret
from stdiobox.wire.http import Exchange, HttpError, PeerGone

PREFIX = "/creds/"
MAX_BODY_BYTES = 16 * 1024
MAX_POSTS = 60
POST_WINDOW_SECONDS = 60

HEADERS = (
    ("Content-Type", "text/html; charset=utf-8"),
    (
        "Content-Security-Policy",
        "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; "
        "frame-ancestors 'none'; base-uri 'none'",
    ),
    ("X-Frame-Options", "DENY"),
    # With no-referrer a browser would post "Origin: null".
    ("Referrer-Policy", "same-origin"),
    ("Cache-Control", "no-store"),
    ("X-Content-Type-Options", "nosniff"),
)
ASK_AGAIN = "Ask the administrator for a new one."
NO_ATTEMPT_LOST = "Nothing was saved, and no attempt was used."

log = logs.get("form")


@dataclass(frozen=True)
class Page:
    status: int
    page: bytes
    headers: tuple[tuple[str, str], ...] = ()

    async def send(self, exchange: Exchange) -> None:
        await exchange.reply(self.status, self.page, HEADERS + self.headers)


class Form:
    def __init__(self, accounts: Accounts) -> None:
        self._links = accounts.links
        self._provider = accounts.provider
        self._store = accounts.context.store
        self._rules = FormRules(accounts.context.settings.public_base_url, self._store.keys.form_csrf)

    async def owns(self, exchange: Exchange) -> bool:
        """Whether the request is for a link of this provider's, in a box of several."""
        return await self._links.find(exchange.path.removeprefix(PREFIX)) is not None

    async def handle(self, exchange: Exchange) -> None:
        try:
            reply = await self._answer(exchange)
        except Unacceptable as fault:
            log.info("form_not_accepted", reason=fault.reason)
            reply = _trouble(
                400, "Not saved", "The form could not be accepted. Open the link again.", fault.advice
            )
        except Refusal as refusal:
            log.error("form_failed", code=refusal.code, message=refusal.message)
            reply = _out_of_order(503)
        except PeerGone:
            raise
        except Exception as error:
            log.bug("form_failed", error)
            reply = _out_of_order(500)
        await reply.send(exchange)

    async def _answer(self, exchange: Exchange) -> Page:
        if not self._rules.is_directed_here(exchange.headers):
            return _trouble(421, "Wrong address", "This form is not served at this address.")
        if exchange.method not in ("GET", "POST"):
            return _trouble(405, "Not allowed", "Open the link in a browser.", header=("Allow", "GET, POST"))
        token = exchange.path.removeprefix(PREFIX)
        live = await self._links.find(token) if self._links.available else None
        nonce = self._rules.nonce_for(exchange.headers)
        csrf = self._rules.csrf(token, nonce)
        if live is None:
            return await self._again(exchange, token, csrf)
        seconds_left = stamps.epoch(live.link.expires_at) - time.time()
        entry = Entry(self._provider, live.variant, live.profile.id, live.public, seconds_left, csrf)
        cookie = (("Set-Cookie", self._rules.cookie(nonce)),)
        if exchange.method == "GET":
            return Page(200, page.form(entry), cookie)
        try:
            return await self._post(exchange, token, entry)
        except Unacceptable as fault:
            if fault.reason not in ("value", "body"):
                raise
            log.info("form_not_accepted", reason=fault.reason)
            problem = Problem(fault.advice, f"The form could not be accepted. {NO_ATTEMPT_LOST}", fault.field)
            return Page(400, page.form(entry, problem), cookie)

    async def _again(self, exchange: Exchange, token: str, csrf: str) -> Page:
        """A reload, Back or a double click shows the browser that used a link up what it saw before."""
        ending = await self._links.ending(csrf)
        if ending and exchange.method == "POST":
            try:
                posted = await self._posted(exchange, token)
            except Unacceptable:
                return _not_valid()
            posted.pop(page.UNCHECKED, None)
            typed = {name: Secret(fields.trimmed(text)) for name, text in posted.items()}
            ending = await self._links.submit(token, typed, csrf)
        return _ended(self._provider.title, ending) if ending else _not_valid()

    async def _posted(self, exchange: Exchange, token: str) -> dict[str, str]:
        try:
            return self._rules.posted(token, exchange.headers, await exchange.body(MAX_BODY_BYTES))
        except HttpError:
            raise Unacceptable("body", "What was entered is far too long, or did not arrive whole.") from None

    async def _post(self, exchange: Exchange, token: str, entry: Entry) -> Page:
        posted = await self._posted(exchange, token)
        unchecked = posted.pop(page.UNCHECKED, None) is not None
        typed = {name: Secret(text) for name, text in checked(entry.variant.secret_fields, posted).items()}
        # Counted last, so that someone without a link cannot use up everyone's allowance.
        if not await self._store.run(self._admit_post):
            message = "Too many forms were sent in the last minute. Wait a minute and open the link again."
            return _trouble(429, "Not saved", message, header=("Retry-After", str(POST_WINDOW_SECONDS)))
        submission = await self._links.submit(token, typed, entry.csrf, unchecked=unchecked)
        log.info("form_submitted", profile=entry.profile, fate=submission.fate.name.lower())
        return _after(submission, entry)

    def _admit_post(self) -> bool:
        with self._store.write() as tx:
            return tx.links.admit_post(time.time(), MAX_POSTS, POST_WINDOW_SECONDS)


async def without_store(exchange: Exchange) -> None:
    """Every link of a box whose store cannot be opened."""
    await _out_of_order(503).send(exchange)


def _after(submission: Submission, entry: Entry) -> Page:
    title, verdict = entry.provider.title, submission.verdict
    match submission.fate:
        case SubmitResult.REJECTED:
            return Page(422, page.form(entry, rejection(entry, verdict, submission.attempts_left)))
        case SubmitResult.VENDOR_IN_TROUBLE:
            return Page(503, page.form(entry, vendor_trouble(entry, verdict)))
        case SubmitResult.KEPT_OLD_SECRETS:
            message = (
                f"{title} could not be reached to check these values, so the account keeps its old ones."
            )
            advice = f"{NO_ATTEMPT_LOST} Try again later, or enter them again and tick the box below."
            return Page(503, page.form(entry, Problem(message, advice, "", offers_unchecked=True)))
    return _ended(title, submission)


def _ended(title: str, submission: Submission) -> Page:
    if submission.fate is SubmitResult.SAVED:
        return Page(200, _saved(title, submission.verdict))
    if submission.fate is SubmitResult.EXHAUSTED:
        advice = f"That was the last attempt, so this link is used up. {ASK_AGAIN}"
        return _trouble(410, "Not saved", submission.verdict.rejection(title), advice)
    return _not_valid()


def rejection(entry: Entry, verdict: Verdict, attempts_left: int) -> Problem:
    """Which secret failed, and what its owner can try."""
    finding = verdict.worst
    failed = [f"What failed is: {each.title}." for each in entry.variant.fields if each.name == finding.field]
    if finding.http_status == 403:
        cure = "It may lack a permission or a scope; make a new one that has it."
    elif finding.http_status in (None, 200, 400, 401):
        cure = (
            "Check that you copied all of it, that it has not expired, and that it is for the account shown."
        )
    else:
        cure = "The address shown may be wrong; if so, tell the administrator."
    left = f"{attempts_left} attempts are left." if attempts_left > 1 else "One attempt is left."
    advice = " ".join([*failed, cure, "Nothing was saved.", left])
    return Problem(verdict.rejection(entry.provider.title), advice, finding.field)


def vendor_trouble(entry: Entry, verdict: Verdict) -> Problem:
    return Problem(
        verdict.trouble(entry.provider.title), f"{NO_ATTEMPT_LOST} Try again in a few minutes.", ""
    )


def _saved(title: str, verdict: Verdict) -> bytes:
    if verdict.outcome is Outcome.UNREACHABLE:
        message = f"Saved, but {title} could not be reached to check them."
        advice = "Tell the administrator, who can run the check again. You can close this page."
        return page.notice(Tone.UNSURE, "Saved without a check", message, advice)
    who = f" {title} says this account is {verdict.identity}." if verdict.identity else ""
    return page.notice(Tone.GOOD, "Account connected", f"Saved.{who} You can close this page.")


def _not_valid() -> Page:
    advice = "It may have expired, been used or replaced, or been cut off when it was copied."
    return _trouble(404, "Link not valid", f"This link is not valid. {ASK_AGAIN}", advice)


def _out_of_order(status: int) -> Page:
    advice = "Try the same link in a few minutes. If that fails too, tell the administrator."
    return _trouble(status, "Not available", "The form is out of order just now.", advice)


def _trouble(
    status: int, heading: str, message: str, advice: str = "", header: tuple[str, str] | None = None
) -> Page:
    return Page(status, page.notice(Tone.BAD, heading, message, advice), (header,) if header else ())
