"""`extras.snapshot.json`: a server's prompts, resources, templates and instructions as they were reviewed.

They are words for a model, as tools are. A provider without the file offers tools only.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stdiobox import stamps
from stdiobox.provider import changes, snapshot
from stdiobox.provider.descriptor import Provider
from stdiobox.provider.problems import Node
from stdiobox.provider.snapshot import Definition
from stdiobox.wire.extras import EXTRA_LISTINGS, Extras

FILE = "extras.snapshot.json"
COMMAND = "stdio-box snapshot-tools --all"


def document(provider: Provider, extras: Extras) -> dict[str, Any]:
    """For `snapshot.render`."""
    return {
        "schema_version": 1,
        "server": snapshot.origin(provider),
        "taken_at": stamps.now(),
        "instructions": extras.instructions,
        "completions": extras.completions,
        **{listing.member: list(entries) for listing, entries in extras.lists.items()},
    }


def extras_of(doc: Mapping[str, Any]) -> Extras:
    prompts, resources, templates = (tuple(doc.get(listing.member) or ()) for listing in EXTRA_LISTINGS)
    return Extras(prompts, resources, templates, doc.get("instructions") or "", bool(doc.get("completions")))


def read(path: Path) -> dict[str, Any]:
    """Raises ProviderError unless the file has the shape of such a snapshot."""
    return snapshot.read_checked(path, _faults, COMMAND)


def load(provider: Provider) -> Extras | None:
    """None without the file. Raises ProviderError."""
    if not os.path.lexists(path := provider.directory / FILE):
        return None
    doc = read(path)
    snapshot.check_origin(provider, doc, FILE, COMMAND)
    return extras_of(doc)


def labelled(extras: Extras) -> list[Definition]:
    """Each thing under a name such as `prompt review`, so that it is compared as a tool is."""
    found: list[Definition] = [
        {"name": f"{listing.noun} {entry[listing.key]}", listing.noun: entry}
        for listing, entries in extras.lists.items()
        for entry in entries
    ]
    if extras.instructions:
        found.append({"name": "the instructions", "text": extras.instructions})
    if extras.completions:
        found.append({"name": "the completions"})
    return found


def describe(old: Extras, new: Extras) -> list[str]:
    """The differences, for the person who reviews them."""
    return changes.describe(*({"server": {}, "tools": labelled(each)} for each in (old, new)))


def summary(extras: Extras) -> str:
    """Such as `4 prompts, 1 resource, instructions`."""
    counts = [(len(entries), listing.noun) for listing, entries in extras.lists.items() if entries]
    parts = [f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts]
    parts += ["instructions"] if extras.instructions else []
    return ", ".join(parts) or "no prompts, resources or instructions"


def _faults(doc: Node) -> Iterator[str]:
    if not isinstance(doc["instructions"].value, str | None):
        yield "instructions must be a string"
    for listing in EXTRA_LISTINGS:
        if not isinstance(doc[listing.member].value, list | None):
            yield f"{listing.member} must be a list"
        for entry in doc[listing.member].each():
            yield from (f"{entry.path} has no {key}" for key in {listing.key, "name"} if not entry[key].text)
