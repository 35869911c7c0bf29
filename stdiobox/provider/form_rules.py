"""The rules of box.yaml's `fields` and `checks`, which add to what provider.yaml says of them."""

from collections.abc import Iterator

from stdiobox.provider.problems import Node, Problem, suggestion
from stdiobox.provider.rules import Scope


def problems(box: Node, descriptor: Node) -> Iterator[Problem]:
    scope = Scope.of(descriptor)
    for name, field in box["fields"].pairs():
        if name not in scope.declared:
            yield field.problem(f"is no field of provider.yaml{suggestion(name, scope.declared)}")
        if field["help_url"]:
            yield from scope.destination(field["help_url"])
    urls = {
        check["http"]["url"].text
        for variant in descriptor["variants"].each()
        for check in variant["checks"].each()
        if check["http"]
    }
    for rule in box["checks"].each():
        if not urls:
            yield rule.problem("applies to no check, since provider.yaml has none over http")
        elif rule["url"] and rule["url"].text not in urls:
            yield rule["url"].problem(f"must be written as in one of the checks: {', '.join(sorted(urls))}")
