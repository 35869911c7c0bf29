"""What `stdio-box dev` keeps between runs: generated keys, the store and the installed server."""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stdiobox.provider import shipped
from stdiobox.provider.descriptor import Provider
from stdiobox.provider.loading import find_provider, load_provider
from stdiobox.refusals import Refusal
from stdiobox.secret import Secret
from stdiobox.settings import MIN_KEY_BYTES

PATH_DIGEST_CHARACTERS = 8
_CACHE = ".cache"


@dataclass(frozen=True)
class DevState:
    """One provider's directory under the user's state directory."""

    provider: Provider
    directory: Path

    def environment(self) -> dict[str, str]:
        """The settings that name this box. An empty one overrides what a shell set for a real box."""
        return {
            "BOX_PROVIDER": self.provider.name,
            "BOX_PROVIDER_DIR": str(self.provider.directory),
            "BOX_PROVIDERS": "",
            "BOX_COMMAND": "",
            "BOX_DATA_DIR": str(self.directory / "data"),
            "BOX_CACHE_DIR": str(self.directory.parent / _CACHE),
            "BOX_STORE_KEY": self._key("store.key").reveal(),
            "BOX_STORE_KEY_FILE": "",
            "BOX_STORE_URL": "",
            "BOX_STORE_URL_FILE": "",
        }

    def client_token(self) -> Secret:
        return self._key("client.token")

    def last_port(self) -> int | None:
        """The port that a pasted client config names."""
        with suppress(OSError, ValueError):
            if 0 < (port := int((self.directory / "port").read_text())) < 2**16:
                return port
        return None

    def remember_port(self, port: int) -> None:
        (self.directory / "port").write_text(f"{port}\n")

    def _key(self, name: str) -> Secret:
        path = self.directory / name
        try:
            if not path.exists():
                _create_whole(path, secrets.token_urlsafe(MIN_KEY_BYTES))
            key = path.read_bytes().strip()
        except OSError as error:
            raise _unusable(path, error) from None
        if len(key) < MIN_KEY_BYTES or not key.isascii():
            hint = (
                "Restore it, or delete it to get a new one. With a new store.key, secrets are entered again."
            )
            raise Refusal("dev_state_unusable", f"{path} does not hold a key.", hint)
        return Secret(key.decode())


def open_state(provider_name_or_dir: str) -> DevState:
    provider = load_provider(find_provider(provider_name_or_dir).resolve())
    directory = cache_directory().with_name(_directory_name(provider))
    try:
        for each in (directory, directory / "data"):
            each.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise _unusable(directory, error) from None
    return DevState(provider, directory)


def cache_directory() -> Path:
    """Where `dev` keeps installed servers. Its parent is made, and holds every provider's state."""
    top = _state_home() / "stdio-box"
    try:
        top.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(top, error) from None
    return top / _CACHE


def environment(provider_name_or_dir: str) -> dict[str, str]:
    return open_state(provider_name_or_dir).environment()


def _state_home() -> Path:
    # The XDG rules say to ignore a relative path.
    named = Path(os.environ.get("XDG_STATE_HOME", ""))
    home = named if named.is_absolute() else Path(os.path.expanduser("~/.local/state"))
    if not home.is_absolute():
        raise Refusal("dev_state_unusable", "This user has no home directory.", "Set XDG_STATE_HOME.")
    return home


def _directory_name(provider: Provider) -> str:
    """A directory that only takes another provider's name must not be handed that one's tokens."""
    if provider.directory == (shipped.PROVIDERS / provider.name).resolve():
        return provider.name
    return f"{provider.name}.{hashlib.sha256(bytes(provider.directory)).hexdigest()[:PATH_DIGEST_CHARACTERS]}"


def _create_whole(path: Path, text: str) -> None:
    """Of two first runs at once one wins, and neither reads half a key."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        draft.write(f"{text}\n")
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)


def _unusable(path: Path, error: OSError) -> Refusal:
    hint = "Set XDG_STATE_HOME to a directory that this user can write."
    return Refusal("dev_state_unusable", f"Cannot use {path}: {error.strerror}.", hint)
