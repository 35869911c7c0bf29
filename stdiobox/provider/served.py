"""The settings and the provider of a box behind the door, as `launch`, `serve` and `doctor` read them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stdiobox.provider import shipped
from stdiobox.provider.descriptor import Provider
from stdiobox.provider.loading import ProviderError, load_provider
from stdiobox.settings import DOOR, PACKAGES_DIR, ConfigError, Settings, load


def load_settings(environ: Mapping[str, str]) -> Settings:
    """Raises ConfigError. A remote provider or a held CLI has no command to name."""
    if not environ.get("BOX_COMMAND"):
        where = {name: environ.get(name, "") for name in ("BOX_PROVIDER", "BOX_PROVIDER_DIR")}
        commandless = False
        with suppress(ConfigError):
            commandless = load_provider(provider_dir(load(where))).command is None
        if commandless:
            return load(environ, [name for name in DOOR if name != "BOX_COMMAND"])
    return load(environ, DOOR)


def provider_dir(settings: Settings) -> Path:
    """Outside the image, the shipped providers are inside the package."""
    directory, name = settings.provider_dir, settings.provider
    if directory == PACKAGES_DIR / name and not directory.exists() and name in shipped.provider_names():
        return shipped.PROVIDERS / name
    return directory


def load_served_provider(settings: Settings, check: Callable[[Provider], object] | None = None) -> Provider:
    """Raises ConfigError. `check` may find more that is wrong in the provider's directory."""
    try:
        provider = load_provider(provider_dir(settings))
        if check:
            check(provider)
    except ProviderError as error:
        raise ConfigError([f"BOX_PROVIDER_DIR: {problem}" for problem in error.problems]) from None
    if provider.name != settings.provider:
        raise ConfigError(
            [f"BOX_PROVIDER must be {provider.name}, the name in its directory's provider.yaml"]
        )
    return provider


@dataclass(frozen=True)
class ProviderSelection:
    """The providers that were asked for. `broken` has the problems of those that cannot be loaded."""

    providers: list[Provider]
    broken: dict[str, list[str]]
    required: set[str]
