"""The files that name the released image: IMAGE, and each provider's manifest."""

import re
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

REPOSITORY = Path(__file__).resolve().parent.parent
MANIFEST = "keystone-service.yaml"
_PATH_PART = r"[a-z0-9]+(?:[._-][a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<name>(?:[a-z0-9.-]+(?::[0-9]+)?/)?{_PATH_PART}(?:/{_PATH_PART})*)"
    r"(?::(?P<version>[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}))?"
    r"@sha256:(?P<digest>[0-9a-f]{64})"
)


class ReleaseError(Exception):
    """A reason to stop the release, in words for the person who started it."""


@dataclass(frozen=True)
class Reference:
    """An image pinned by digest."""

    text: str
    name: str
    version: str | None
    digest: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        found = _REFERENCE.fullmatch(text)
        if found is None:
            raise ReleaseError(f"{text!r} is not <name in lower case>:<version>@sha256:<64 hex digits>")
        return cls(text, found["name"], found["version"], found["digest"])

    @property
    def is_placeholder(self) -> bool:
        return set(self.digest) == {"0"}


@dataclass(frozen=True)
class Manifest:
    """A package's manifest, and where in its text the image stands."""

    path: Path
    name: str
    version: str
    image: Reference
    text: str
    image_span: tuple[int, int]

    def with_image(self, image: Reference) -> str:
        """The text with another image. Only that value changes, so comments and layout stay."""
        start, end = self.image_span
        written = self.text[start:end]
        if self.image.text not in written:
            raise ReleaseError(f"{self.path}: write containers.mcp.image on one line, without escapes")
        return self.text[:start] + written.replace(self.image.text, image.text) + self.text[end:]


def released_image(root: Path) -> Reference | None:
    """What IMAGE pins: nothing before the first release."""
    lines = [line.strip() for line in _read(root / "IMAGE").removeprefix("\ufeff").splitlines()]
    pinned = [line for line in lines if line and not line.startswith("#")]
    if len(pinned) > 1:
        raise ReleaseError(f"{root / 'IMAGE'} names {len(pinned)} images; keep one")
    return Reference.parse(pinned[0]) if pinned else None


def manifests(root: Path) -> list[Manifest]:
    return [_manifest(path) for path in sorted(root.glob(f"providers/*/{MANIFEST}"))]


def _manifest(path: Path) -> Manifest:
    text = _read(path)
    try:
        document = YAML(typ="safe", pure=True).compose(text)
        image = _scalar(document, "containers", "mcp", "image")
        name, version = _scalar(document, "name").value, _scalar(document, "version").value
        span = (image.start_mark.index, image.end_mark.index)
        return Manifest(path, name, version, Reference.parse(image.value), text, span)
    except (YAMLError, ReleaseError) as error:
        raise ReleaseError(f"{path}: {error}") from None


def _scalar(node: Node | None, *keys: str) -> ScalarNode:
    for key in keys:
        pairs = node.value if isinstance(node, MappingNode) else []
        node = next((value for name, value in pairs if name.value == key), None)
    if not isinstance(node, ScalarNode):
        raise ReleaseError(f"{'.'.join(keys)} is missing")
    return node


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except OSError as error:
        raise ReleaseError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ReleaseError(f"{path} is not UTF-8; save it as UTF-8") from None
