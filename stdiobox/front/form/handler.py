"""`/creds/<token>`: where the owner of an account types its secrets. The token is never logged."""

import time
from dataclasses import dataclass

from stdiobox import logs, stamps
from stdiobox.accounts.checks import Outcome, Verdict
from stdiobox.accounts.form_links import LiveLink, Submission, SubmitResult
from stdiobox.accounts.operations import Accounts
from stdiobox.front.form import page
from stdiobox.front.form.page import Entry, Problem, Tone
from stdiobox.front.form.rules import FormRules, Unacceptable
from stdiobox.refusals import Refusal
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
        if live is None:
            return _not_valid()
        nonce = self._rules.nonce_for(exchange.headers)
        seconds_left = stamps.epoch(live.link.expires_at) - time.time()
        csrf = self._rules.csrf(token, nonce)
        entry = Entry(self._provider, live.variant, live.profile.id, live.public, seconds_left, csrf)
        if exchange.method == "GET":
            return Page(200, page.form(entry), (("Set-Cookie", self._rules.cookie(nonce)),))
        return await self._post(exchange, token, live, entry)

    async def _post(self, exchange: Exchange, token: str, live: LiveLink, entry: Entry) -> Page:
        try:
            body = await exchange.body(MAX_BODY_BYTES)
        except HttpError as error:
            raise Unacceptable("body", error.message) from None
        typed = self._rules.typed_secrets(token, live.variant, exchange.headers, body)
        # Counted last, so that someone without a link cannot use up everyone's allowance.
        if not await self._store.run(self._admit_post):
            message = "Too many forms were sent in the last minute. Wait a minute and open the link again."
            return _trouble(429, "Not saved", message, header=("Retry-After", str(POST_WINDOW_SECONDS)))
        submission = await self._links.submit(token, typed)
        log.info("form_submitted", profile=live.profile.id, fate=submission.fate.name.lower())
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
        case SubmitResult.SAVED:
            return Page(200, _saved(title, verdict))
        case SubmitResult.REJECTED:
            left = submission.attempts_left
            advice = "Nothing was saved. " + (
                f"{left} attempts are left." if left > 1 else "One attempt is left."
            )
            return Page(422, page.form(entry, Problem(verdict.rejection(title), advice)))
        case SubmitResult.EXHAUSTED:
            advice = f"That was the last attempt, so this link is used up. {ASK_AGAIN}"
            return _trouble(410, "Not saved", verdict.rejection(title), advice)
        case SubmitResult.NOT_LIVE:
            return _not_valid()


def _saved(title: str, verdict: Verdict) -> bytes:
    if verdict.outcome is Outcome.UNREACHABLE:
        message = f"Saved, but {title} could not be reached to check them."
        advice = "Tell the administrator, who can run the check again. You can close this page."
        return page.notice(Tone.UNSURE, "Saved without a check", message, advice)
    who = f" {title} says this account is {verdict.identity}." if verdict.identity else ""
    return page.notice(Tone.GOOD, "Account connected", f"Saved.{who} You can close this page.")


def _not_valid() -> Page:
    # After a double click the browser shows the second answer, which is this one.
    advice = "A link works once. If you pressed the button twice, the first press may have saved."
    return _trouble(404, "Link not valid", f"This link is not valid. {ASK_AGAIN}", advice)


def _out_of_order(status: int) -> Page:
    advice = "Try the same link in a few minutes. If that fails too, tell the administrator."
    return _trouble(status, "Not available", "The form is out of order just now.", advice)


def _trouble(
    status: int, heading: str, message: str, advice: str = "", header: tuple[str, str] | None = None
) -> Page:
    return Page(status, page.notice(Tone.BAD, heading, message, advice), (header,) if header else ())
