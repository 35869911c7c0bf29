"""Prints the run-time packages of poetry.lock, with every extra, as hashed requirements for pip."""

import re
import sys
import tomllib
from collections.abc import Iterator

_ALWAYS = 'python_version >= "3"'


def requirements(lock_text: str) -> Iterator[str]:
    for package in tomllib.loads(lock_text)["package"]:
        if "main" not in package["groups"]:
            continue
        markers = package.get("markers", {})
        marker = markers.get("main") if isinstance(markers, dict) else markers
        condition = "; " + re.sub(r'extra == "[^"]+"', _ALWAYS, marker) if marker else ""
        hashes = "".join(f" --hash={file['hash']}" for file in package["files"])
        yield f"{package['name']}=={package['version']}{condition}{hashes}"


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as lock:
        print(*requirements(lock.read()), sep="\n")
