"""Finds the secrets that READMEs put into arguments and URLs, which would be written to provider.yaml.

A typed command is refused for what looks like a secret. A pasted block may be unread, and a short password
looks like any word, so of a block only what is plainly a setting is kept.
"""

import re
from collections.abc import Collection, Iterable, Mapping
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

# Flags whose values are settings, by their last word.
_SETTING = (
    "transport|mode|type|format|level|tier|preset|tool|toolset|feature|categor(y|ie)|scope|model|browser|env"
    "|environment|region|profile|host|hostname|domain|port|timeout|limit|timezone|locale|lang|language|version"
    "|dir|directory|path|file|root|repo|repository|org|organization|project|workspace|namespace|user|name|email"
)
_SETTING_FLAG = re.compile(rf"(?i)--?([a-z0-9]+[-_.])*(({_SETTING})s?|(max|min)[-_][a-z_-]+)")
_PLAIN_WORD = re.compile(r"(?i)true|false|stdio|mcp|serve|server|start|run|all|\.|")
# After one hyphen, more than a letter may be a flag with its value: -pSECRET.
_FLAG = re.compile(r"--([A-Za-z][A-Za-z0-9._-]*)?|-[A-Za-z]|-stdio")
_PATH = re.compile(r"(/[A-Z]?[a-z]+(/|$)|~/|\.\.?/|[A-Za-z]:\\)[^=;?]*")
_PLAIN_URL = re.compile(r"(?i:[a-z0-9+]+://[\w.:\[\]{}-]+)(/([a-z._-]*|v?[0-9][0-9.]{0,3}))*")


def without_secrets(
    source: Source, secret_fields: Collection[str], *, pasted: bool, vouched: bool = False
) -> Source:
    """Drops a flag such as --access-token where a secret field is named after it. Raises ConfigError.

    Where the author has `vouched` for the arguments, only the value of a secret variable is refused.
    """
    values = [value for name, value in source.env.items() if name in secret_fields]
    known = [value for value in (*values, *source.headers.values()) if len(value) >= MIN_REPEATED_CHARACTERS]
    if isinstance(source.server, RemoteUrl):
        _check_url(source.server.url, known, pasted=pasted, vouched=vouched)
        return source
    words, kept, notes, doubted, open_flag = list(source.arguments), [], [], [], ""
    while words:
        place = f"argument {len(source.arguments) - len(words) + 1}"
        word = words.pop(0)
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        owner = flag or open_flag
        # A flag covers one value, as a password may follow `--user ann`. One in the plural takes a list.
        open_flag = owner if not equals and (flag or owner.endswith("s")) else ""
        if (equals or not flag) and _FLAG.fullmatch(owner):
            place += f" (after {owner})"
        is_secret_flag = (
            equals or (words and not _FLAG.fullmatch(words[0].partition("=")[0]))
        ) and SECRET_NAME.search(flag)
        if is_secret_flag and (field := _named_after(flag, secret_fields)):
            notes.append(f"{flag} is left out: the server gets {field} as a variable instead")
            del words[: 0 if equals else 1]
            continue
        if any(each in word for each in known):
            cure = "leave it out, or name the variable with --field or --env if it is no secret"
            raise ConfigError([f"{place} repeats a secret variable's value; {cure}"])
        if not vouched:
            if is_secret_flag:
                raise _secret_argument(f"the value of {flag}")
            if _UNFILLED.search(word):
                raise ConfigError([f"{place} is a blank, and the box expands nothing; give its value"])
            if _looks_secret(word) or (pasted and _OPAQUE.search(word)):
                raise _secret_argument(place)
            if pasted and not _is_setting(flag, value, owner):
                doubted.append(place)
        kept.append(word)
    if doubted:
        raise ConfigError(
            [
                f"a short secret looks like any word, so look at {', '.join(doubted)}, counted after the "
                "server's name. If none is a secret, add --plain-arguments. Else take the secret out of the "
                "block, and name the variable that the server reads instead with --secret"
            ]
        )
    return replace(source, arguments=tuple(kept), notes=(*source.notes, *notes))


def refuse_fixed_secrets(variables: Mapping[str, str]) -> None:
    """Other tools take a token by --env, so people give it so here. Raises ConfigError."""
    for name, value in variables.items():
        if _looks_secret(value) or (SECRET_NAME.search(name) and not _PLAIN_WORD.fullmatch(value)):
            raise ConfigError(
                [
                    f"--env {name} looks like a secret, and would be written to provider.yaml. Use "
                    f"--secret {name}, with no value. If it is no secret, add --plain-arguments"
                ]
            )


def _check_url(url: str, known: Iterable[str], *, pasted: bool, vouched: bool) -> None:
    cure = "Give the plain URL as the command, and name the secret's header with --secret and --auth"
    if any(value in url for value in known):
        raise ConfigError([f"the URL repeats a secret, and would be written to provider.yaml. {cure}"])
    doubted = pasted and (_OPAQUE.search(url) or not _PLAIN_URL.fullmatch(url))
    if not vouched and (doubted or _looks_secret(url) or _UNFILLED.search(url)):
        raise ConfigError(
            [
                f"the URL may hold a secret or a blank, and would be written to provider.yaml. {cure}. "
                "If it holds neither, add --plain-arguments"
            ]
        )


def _looks_secret(text: str) -> bool:
    return bool(_SECRET_INSIDE.search(text)) or hide_token_shapes(text) != text


def _is_setting(flag: str, value: str, owner: str) -> bool:
    """Of one argument, which is a flag, a value of the flag `owner`, or both."""
    is_named = _SETTING_FLAG.fullmatch(owner)
    if flag and not (is_named or _FLAG.fullmatch(flag)):
        return False
    if "://" in value:
        return bool(_PLAIN_URL.fullmatch(value))
    is_list_of_words = re.fullmatch(r"[\w.,/@+ -]*|(localhost|[\w-]+\.[\w.-]+):[0-9]{2,5}", value)
    return bool(_PLAIN_WORD.fullmatch(value) or _PATH.fullmatch(value) or (is_named and is_list_of_words))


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
