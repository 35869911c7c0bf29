"""Where the providers and schemas that come with the box are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the data inside the package; a checkout has it at the top of the repository.
_TOP = _PACKAGE / "shipped" if (_PACKAGE / "shipped" / "schema").is_dir() else _PACKAGE.parent

PROVIDERS = _TOP / "providers"
SCHEMAS = _TOP / "schema"


def provider_names() -> list[str]:
    return sorted(path.parent.name for path in PROVIDERS.glob("*/provider.yaml"))
