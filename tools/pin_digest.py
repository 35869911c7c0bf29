"""Write a pushed image into IMAGE and the packages that follow it, and print the pull request's text."""

import argparse
import sys
import tomllib
from pathlib import Path

from tools.release_files import REPOSITORY, Manifest, Reference, ReleaseError, manifests, released_image


def pin(root: Path, image: Reference) -> str:
    """Pin the image and describe what changed. Every file is read and checked before one is written."""
    _check_release(root, image)
    previous = released_image(root)
    our_names = {image.name, (previous or image).name}
    packages = manifests(root)
    following = [each for each in packages if each.image.is_placeholder or each.image.name in our_names]
    texts = {each.path: each.with_image(image) for each in following} | {root / "IMAGE": f"{image.text}\n"}
    for path, text in texts.items():
        path.write_bytes(text.encode())
    return _description(image, following, [each for each in packages if each not in following])


def _check_release(root: Path, image: Reference) -> None:
    if image.is_placeholder:
        raise ReleaseError("the all-zero digest is a placeholder; pass the digest that the push reported")
    try:
        version = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    except (OSError, ValueError, KeyError):
        raise ReleaseError(f"{root} has no pyproject.toml with a project version") from None
    if image.version != version:
        raise ReleaseError(f"the image must be tagged {version}, the version in pyproject.toml")


def _description(image: Reference, pinned: list[Manifest], others: list[Manifest]) -> str:
    lines = [f"Pins `{image.text}`.", "", "| Package | Version | Image |", "|---|---|---|"]
    lines += [f"| {each.name} | {each.version} | pinned |" for each in pinned]
    lines += [f"| {each.name} | {each.version} | keeps `{each.image.name}` |" for each in others]
    lines += ["", "Tags never move. Before merging, raise each pinned version that already has a tag."]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.pin_digest", description=__doc__)
    parser.add_argument("image", help="<name>:<version>@sha256:<digest>")
    parser.add_argument("--root", type=Path, default=REPOSITORY, help="the repository (default: this one)")
    args = parser.parse_args(argv)
    try:
        print(pin(args.root, Reference.parse(args.image)))
    except (ReleaseError, OSError) as error:
        print(f"pin_digest: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
