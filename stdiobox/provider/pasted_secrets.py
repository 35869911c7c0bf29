"""Finds the secrets that READMEs put into arguments and URLs, which would be written to provider.yaml."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from stdiobox.masking import hide_token_shapes
from stdiobox.provider.readme_command import RemoteUrl, Source
from stdiobox.settings import ConfigError

# A shorter value, such as "true" or "stdio", is in an argument by chance.
MIN_REPEATED_CHARACTERS = 8

_KEY = r"(api|access|secret|private|license|auth|app|client|service|subscription|account)[-_]?key"
_SECRET_WORD = rf"(token|secret|password|passwd|{_KEY}|(?<![a-z])(pat|pass|pwd|bearer)|(?<![\w-])-*key)"
SECRET_NAME = re.compile(rf"(?i){_SECRET_WORD}$")
_SECRET_INSIDE = re.compile(
    rf"(?i)://[^/\s]*:[^/\s]*@|https?://[^/\s]+@"
    rf"|(authorization|{_SECRET_WORD})\\?[\"']?\s*[:=]\s*\S|\bbearer \S"
)
_OPAQUE = re.compile(r"(?<![\w+])(?=[\w+]*[0-9])(?=[\w+]*[A-Za-z])[\w+]{24,}", re.ASCII)
_UNFILLED = re.compile(r"\$\{[^}]*\}|\$[A-Z_]{2,}|^<.+>$|=<.+>$")


def without_secrets(source: Source, secret_fields: Collection[str], *, pasted: bool) -> Source:
    """Drops a flag such as --access-token where a secret field is named after it. Raises ConfigError.

    In what was `pasted`, and so perhaps not read, any long run of letters and digits counts as a secret.
    """
    values = [value for name, value in source.env.items() if name in secret_fields]
    known = [value for value in (*values, *source.headers.values()) if len(value) >= MIN_REPEATED_CHARACTERS]
    if isinstance(source.server, RemoteUrl):
        if _holds_secret(source.server.url, known, pasted) or _UNFILLED.search(source.server.url):
            raise ConfigError(
                [
                    "the URL holds a secret or a blank, and would be written to provider.yaml. Give the "
                    "plain URL as the command, and name the secret's header with --secret and --auth"
                ]
            )
        return source
    words, kept, notes = list(source.arguments), [], []
    while words:
        place = f"argument {len(source.arguments) - len(words) + 1}"
        flag, equals, _ = (word := words.pop(0)).partition("=")
        has_value = equals or (words and not words[0].startswith("-"))
        if flag.startswith("-") and has_value and SECRET_NAME.search(flag):
            if not (field := _named_after(flag, secret_fields)):
                raise _secret_argument(f"the value of {flag}")
            notes.append(f"{flag} is left out: the server gets {field} as a variable instead")
            del words[: 0 if equals else 1]
        elif _UNFILLED.search(word):
            raise ConfigError([f"{place} is a blank to fill in, and the box expands nothing; give its value"])
        elif _holds_secret(word, known, pasted):
            raise _secret_argument(place)
        else:
            kept.append(word)
    return replace(source, arguments=tuple(kept), notes=(*source.notes, *notes))


def _holds_secret(text: str, known: Iterable[str], pasted: bool) -> bool:
    shaped = _SECRET_INSIDE.search(text) or hide_token_shapes(text) != text
    return bool(shaped or (pasted and _OPAQUE.search(text)) or any(value in text for value in known))


def _named_after(flag: str, fields: Iterable[str]) -> str | None:
    ending = re.sub(r"[-_]", "", flag).upper()
    return next((name for name in fields if name.replace("_", "").endswith(ending)), None)


def _secret_argument(place: str) -> ConfigError:
    return ConfigError(
        [
            f"{place} looks like a secret, and every user of a machine can read arguments. Leave it out, "
            "and name the variable that the server reads instead with --secret. If it is no secret, "
            "add --plain-arguments"
        ]
    )
