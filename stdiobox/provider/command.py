"""The grammar of a server's command: `uvx name==version …` or `npx [-y] name@version …`.

The command is never run. It names one exact release, and the arguments for its executable.
"""

import re
import shlex
from dataclasses import dataclass
from enum import StrEnum

from stdiobox.refusals import Refusal

MAX_COMMAND_CHARACTERS = 4096

_DISTRIBUTION = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?")
NPM_PACKAGE = re.compile(r"(@[a-z0-9][a-z0-9._-]*/)?[A-Za-z0-9][A-Za-z0-9._-]*")
_NUMBER = r"(0|[1-9][0-9]*)"
_NPM_VERSION = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*)?")
_GRAMMAR = "Write uvx <distribution>==<version> [arguments] or npx [-y] <package>@<X.Y.Z> [arguments]."


class Installer(StrEnum):
    UVX = "uvx"
    NPX = "npx"

    @property
    def lock(self) -> str:
        return "requirements.txt" if self is Installer.UVX else "package-lock.json"

    @property
    def files(self) -> list[str]:
        """All that an install reads."""
        return [self.lock] if self is Installer.UVX else [self.lock, "package.json"]

    @property
    def separator(self) -> str:
        """Between a package and its exact version."""
        return "==" if self is Installer.UVX else "@"


@dataclass(frozen=True)
class Command:
    """`package` is normalised for Python, and as written for npm."""

    kind: Installer
    package: str
    version: str
    arguments: tuple[str, ...] = ()

    @property
    def release(self) -> str:
        return f"{self.package}{self.kind.separator}{self.version}"

    @property
    def text(self) -> str:
        runner = "uvx" if self.kind is Installer.UVX else "npx -y"
        return f"{runner} {shlex.join([self.release, *self.arguments])}"


def parse_command(text: str) -> Command:
    """Raises Refusal `box_command_invalid`."""
    runner, *words = _split(text) or [""]
    if runner not in tuple(Installer):
        raise _invalid("it must start with uvx or npx")
    kind = Installer(runner)
    if kind is Installer.NPX and words[:1] in (["-y"], ["--yes"]):
        words = words[1:]
    if not words:
        raise _invalid("it names no package")
    release, *arguments = words
    if release.startswith("-"):
        raise _invalid(
            f"the flag {release.partition('=')[0]!r} before the package would bypass the lock file"
        )
    package, version = _python_release(release) if kind is Installer.UVX else _npm_release(release)
    return Command(kind, package, version, tuple(arguments))


def _split(text: str) -> list[str]:
    if len(text) > MAX_COMMAND_CHARACTERS:
        raise _invalid(f"it is longer than {MAX_COMMAND_CHARACTERS} characters")
    if "\0" in text:
        raise _invalid("it has a NUL character")
    try:
        return shlex.split(text)
    except ValueError as error:
        raise _invalid(f"its quoting is broken ({str(error).lower()})") from None


def _python_release(release: str) -> tuple[str, str]:
    # Imported late: the daemon of a launched box parses no command.
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion, Version

    name, equals, version = release.partition("==")
    if not equals or not _DISTRIBUTION.fullmatch(name):
        raise _invalid("the package must be a plain name, then == and an exact version")
    try:
        Version(version)
    except InvalidVersion:
        raise _invalid(f"{version!r} is not one exact version") from None
    return canonicalize_name(name), version.strip()


def _npm_release(release: str) -> tuple[str, str]:
    name, _, version = release.rpartition("@")
    if not NPM_PACKAGE.fullmatch(name):
        raise _invalid("the package must be a plain name, then @ and an exact version")
    if not _NPM_VERSION.fullmatch(version):
        raise _invalid(f"{version!r} is not one exact version")
    return name, version


def _invalid(reason: str) -> Refusal:
    return Refusal("box_command_invalid", f"The server command cannot be used: {reason}.", _GRAMMAR)
