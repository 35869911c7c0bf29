"""The pages of the one-time form. All text enters the markup through `_html`, which escapes it."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from html import escape
from pathlib import Path
from urllib.parse import unquote, urlsplit

from stdiobox.provider.descriptor import Field, FieldType, HttpCheck, Provider, Variant, fill

# Not a field's name, which is in capitals.
UNCHECKED = "unchecked"


class Tone(Enum):
    """A notice's colour, and the sign that says the same without colour."""

    GOOD = "✓"
    UNSURE = "?"
    BAD = "!"


@dataclass(frozen=True)
class Entry:
    """What the page that asks for secrets shows."""

    provider: Provider
    variant: Variant
    profile: str
    public: Mapping[str, str]
    seconds_left: float
    csrf: str


@dataclass(frozen=True)
class Problem:
    """`field` is the one at fault, where that is known."""

    message: str
    advice: str
    field: str | None = None
    offers_unchecked: bool = False


def notice(tone: Tone, heading: str, message: str, advice: str = "") -> bytes:
    """A page with nothing to fill in."""
    body = _html(
        '<div class="mark {tone}" aria-hidden="true">{sign}</div>\n<h1>{heading}</h1>\n<p>{message}</p>\n',
        tone=tone.name.lower(),
        sign=tone.value,
        heading=heading,
        message=message,
    )
    return _page(
        heading, _join([body, _html('<p class="quiet">{text}</p>', text=advice) if advice else _NONE])
    )


def form(entry: Entry, problem: Problem | None = None) -> bytes:
    heading = f"Connect {entry.provider.title}"
    minutes = max(1, math.ceil(entry.seconds_left / 60))
    body = _html(
        _FORM,
        heading=heading,
        problem=_html(_PROBLEM, message=problem.message, advice=problem.advice) if problem else _NONE,
        facts=_facts(entry),
        csrf=entry.csrf,
        fields=_join(_input(entry, each, problem) for each in entry.variant.secret_fields),
        unchecked=_html(_UNCHECKED, name=UNCHECKED) if problem and problem.offers_unchecked else _NONE,
        lifetime=f"{minutes} minutes" if minutes > 1 else "a minute",
    )
    # A screen reader says the title first, and announces no alert that was there when the page loaded.
    return _page(f"Not accepted: {heading}" if problem else heading, body)


def destinations(entry: Entry, secret: Field) -> list[str]:
    """The hosts that will see this secret, as far as the provider's description tells."""
    checks = [each for each in entry.variant.checks if isinstance(each, HttpCheck)]
    swaps = entry.provider.egress.swap if entry.provider.egress else ()
    templates = [each.url for each in checks if each.auth and each.auth.field == secret.name]
    templates += [each.to for each in swaps if each.field == secret.name]
    if not templates:
        templates = [f"{{{each.name}}}" for each in entry.variant.public_fields if each.type is FieldType.URL]
    hosts: dict[str, str] = {}
    for template in templates:
        try:
            hosts.setdefault(*_host(fill(template, entry.public, quote=True)))
        except KeyError:  # A rule for another variant's field.
            continue
    return list(hosts.values())


def _host(address: str) -> tuple[str, str]:
    """An address's host, and how to show it: in ASCII, so that a look-alike name stands out."""
    url = urlsplit(address if "://" in address else f"https://{address}")
    shown = unquote(url.netloc.rpartition("@")[2]).lower()
    try:
        shown = shown.encode("idna").decode()
    except UnicodeError:
        shown = shown.encode("ascii", "backslashreplace").decode()
    return url.hostname or shown, shown if url.scheme == "https" else f"{shown} (not encrypted)"


def _facts(entry: Entry) -> "_Markup":
    rows = [("Account", entry.profile, entry.variant.title)]
    rows += [(each.title, entry.public.get(each.name, ""), "") for each in entry.variant.public_fields]
    return _join(_html(_FACT, name=name, value=value, note=note) for name, value, note in rows)


def _input(entry: Entry, secret: Field, problem: Problem | None) -> "_Markup":
    if hosts := destinations(entry, secret):
        where = _html("Will be sent to <strong>{hosts}</strong>", hosts=", ".join(hosts))
    else:
        where = _html("Will be given to the <strong>{title}</strong> connector", title=entry.provider.title)
    invalid = _Markup(' aria-invalid="true"' if problem and problem.field in (None, secret.name) else "")
    return _html(
        _INPUT,
        name=secret.name,
        label=secret.title,
        help=_help(entry, secret),
        hint=secret.hint,
        where=where,
        invalid=invalid,
    )


def _help(entry: Entry, secret: Field) -> "_Markup":
    # A template may name a field of another variant, and an administrator may have imported any value.
    with suppress(KeyError, ValueError):
        url = fill(secret.help_url, entry.public, quote=True)
        if urlsplit(url).scheme in ("https", "http"):
            return _html(_HELP, url=url, host=_host(url)[1])
    return _NONE


class _Markup(str):
    """Text that is HTML already."""


def _html(template: str, **parts: str) -> _Markup:
    safe = {name: part if isinstance(part, _Markup) else escape(part) for name, part in parts.items()}
    return _Markup(template.format(**safe))


def _join(parts: Iterable[_Markup]) -> _Markup:
    return _Markup("".join(parts))


def _page(title: str, body: _Markup) -> bytes:
    return _html(_PAGE, title=title, style=_style(), body=body).encode(errors="replace")


@cache
def _style() -> _Markup:
    return _Markup(Path(__file__).with_suffix(".css").read_text(encoding="utf-8"))


_NONE = _Markup("")

# keystonectl's nginx adds "Referrer-Policy: no-referrer", under which a browser posts "Origin: null".
# The meta element wins over every header.
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="same-origin">
<meta name="robots" content="noindex">
<title>{title}</title>
<style>
{style}</style>
</head>
<body>
<main>
{body}
</main>
</body>
</html>
"""

_FORM = """<h1>{heading}</h1>
<p>What you enter here is checked, then stored encrypted. It is never shown again, not even in chat.</p>
{problem}<dl>
{facts}</dl>
<form method="post" autocomplete="off" accept-charset="utf-8">
<input type="hidden" name="csrf" value="{csrf}">
{fields}{unchecked}<button type="submit">Check and save</button>
</form>
<p class="quiet">This link works once and expires in {lifetime}.
If you did not expect it, or do not know an address above, close this page.</p>"""

_PROBLEM = """<div class="problem" role="alert"><p>{message}</p><p>{advice}</p></div>
"""

_HELP = """
<p class="quiet"><a href="{url}" target="_blank" rel="noreferrer">Make one at {host}</a></p>"""

_UNCHECKED = """<label class="choice"><input type="checkbox" name="{name}" value="yes">
Save without a check, in place of the token that works now</label>
"""

_FACT = """<div><dt>{name}</dt><dd><strong>{value}</strong></dd><dd class="quiet">{note}</dd></div>
"""

# No maxlength: a browser would cut a pasted token without a word.
_INPUT = """<div class="field">
<label for="{name}">{label}</label>
<p class="quiet" id="{name}-hint">{hint}</p>{help}
<input type="password" autocomplete="off" id="{name}" name="{name}" required spellcheck="false"
 autocapitalize="off" aria-describedby="{name}-hint {name}-where"{invalid}>
<p class="quiet" id="{name}-where">{where}</p>
</div>
"""
