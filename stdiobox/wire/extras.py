"""What a server offers beside its tools: prompts, resources, resource templates and instructions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

Entry = Mapping[str, Any]


class Listing(NamedTuple):
    """One of MCP's lists. `member` holds it in a result, and `key` tells its entries apart."""

    method: str
    capability: str
    member: str
    key: str
    noun: str


TOOLS = Listing("tools/list", "tools", "tools", "name", "tool")
PROMPTS = Listing("prompts/list", "prompts", "prompts", "name", "prompt")
RESOURCES = Listing("resources/list", "resources", "resources", "uri", "resource")
TEMPLATES = Listing("resources/templates/list", "resources", "resourceTemplates", "uriTemplate", "template")
EXTRA_LISTINGS = (PROMPTS, RESOURCES, TEMPLATES)


@dataclass(frozen=True)
class Extras:
    """Falsy when there is nothing. `completions` says that the server completes arguments."""

    prompts: tuple[Entry, ...] = ()
    resources: tuple[Entry, ...] = ()
    templates: tuple[Entry, ...] = ()
    instructions: str = ""
    completions: bool = False

    def __bool__(self) -> bool:
        return bool(self.prompts or self.resources or self.templates or self.instructions)

    @property
    def lists(self) -> dict[Listing, tuple[Entry, ...]]:
        return {PROMPTS: self.prompts, RESOURCES: self.resources, TEMPLATES: self.templates}

    @property
    def capabilities(self) -> set[str]:
        listed = {listing.capability for listing, entries in self.lists.items() if entries}
        return listed | {"completions"} if listed and self.completions else listed

    def only(self, keep: Callable[[Entry], object]) -> Self:
        """With those prompts, resources and templates that pass. Each of them has a `name`."""
        prompts, resources, templates = (tuple(filter(keep, entries)) for entries in self.lists.values())
        return replace(self, prompts=prompts, resources=resources, templates=templates)

    def each(self, change: Callable[[Entry], Entry]) -> Self:
        prompts, resources, templates = (tuple(map(change, entries)) for entries in self.lists.values())
        return replace(self, prompts=prompts, resources=resources, templates=templates)


NO_EXTRAS = Extras()
