"""Tag the release that IMAGE pins, and its packages, and print the release notes. Pushes nothing."""

import argparse
import subprocess
import sys
from pathlib import Path

from tools.release_files import REPOSITORY, Manifest, ReleaseError, manifests, released_image

GIT_TIMEOUT_SECONDS = 60


def tag(root: Path, registry_digest: str) -> str:
    """Make the missing tags at HEAD and describe the release. One conflict, and no tag is made."""
    image = released_image(root)
    if image is None:
        raise ReleaseError("IMAGE pins nothing yet; run the Release image workflow first")
    if registry_digest != f"sha256:{image.digest}":
        raise ReleaseError(
            f"the registry has {registry_digest} for this version, but IMAGE pins {image.text}"
        )
    release = f"v{image.version}"
    packages = {f"{each.name}/v{each.version}": each for each in manifests(root) if each.image == image}
    contents = {release: root / "IMAGE"} | {name: each.path.parent for name, each in packages.items()}
    existing = set(_git(root, "tag", "--list").split())
    if changed := [
        name for name, path in contents.items() if name in existing and _differs(root, name, path)
    ]:
        raise ReleaseError(f"already tagged with other contents: {', '.join(changed)}. Raise the version.")
    for name in contents.keys() - existing:
        _git(root, "tag", name)
    return _notes(image.text, packages)


def _differs(root: Path, tag_name: str, path: Path) -> bool:
    return bool(_git(root, "diff", "--name-only", f"refs/tags/{tag_name}", "HEAD", "--", str(path)))


def _notes(image: str, packages: dict[str, Manifest]) -> str:
    return "\n".join([f"Image: `{image}`", "", "Package tags:", *(f"- `{name}`" for name in packages)])


def _git(root: Path, *arguments: str) -> str:
    done = subprocess.run(
        ["git", *arguments], cwd=root, capture_output=True, text=True, timeout=GIT_TIMEOUT_SECONDS
    )
    if done.returncode != 0:
        raise ReleaseError(f"git {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.tag_release", description=__doc__)
    parser.add_argument(
        "registry_digest", help="sha256:<digest>, as the registry reports it for this version"
    )
    parser.add_argument("--root", type=Path, default=REPOSITORY, help="the repository (default: this one)")
    args = parser.parse_args(argv)
    try:
        print(tag(args.root.resolve(), args.registry_digest))
    except (ReleaseError, OSError, subprocess.TimeoutExpired) as error:
        print(f"tag_release: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
