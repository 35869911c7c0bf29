"""The tools that callers see. It comes from the snapshot, never from a running child."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stdiobox.provider import held, naming, snapshot
from stdiobox.provider.descriptor import Provider
from stdiobox.provider.loading import ProviderError
from stdiobox.provider.snapshot import Definition


@dataclass(frozen=True)
class Tool:
    """`definition` is the child's, under the published name."""

    name: str
    child_name: str
    definition: Definition


@dataclass(frozen=True)
class Catalog:
    """`tools` goes by published name. `listed` is what the child itself lists, hidden tools included."""

    tools: Mapping[str, Tool]
    listed: tuple[Definition, ...]


def build_catalog(provider: Provider, definitions: Iterable[Definition]) -> Catalog:
    """Raises ProviderError for names that cannot be published."""
    listed = tuple(definitions)
    published, problems = naming.publish(provider.naming, [each["name"] for each in listed])
    if problems:
        raise ProviderError([f"{path}: {message}" for path, message in problems])
    own = snapshot.by_name(listed)
    tools = {name: Tool(name, child, own[child] | {"name": name}) for name, child in published.items()}
    return Catalog(tools, listed)


def load_catalog(provider: Provider) -> Catalog:
    if isinstance(provider.server, held.CliServer):
        return build_catalog(provider, held.tool_definitions(provider.server))
    doc = snapshot.read(provider.directory / snapshot.FILE)
    for key, wanted in snapshot.origin(provider).items():
        if (found := doc["server"].get(key)) != wanted:
            raise ProviderError(
                [
                    f"{snapshot.FILE}: server.{key} is {found!r}, but provider.yaml has {wanted!r}; "
                    "write it again with stdio-box snapshot-tools"
                ]
            )
    return build_catalog(provider, doc["tools"])
