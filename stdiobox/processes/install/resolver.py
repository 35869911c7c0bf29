"""Resolves the lock of a new provider. As in an install, no package runs code of its own."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from uv import find_uv_bin

from stdiobox.processes.install.environment import InstallEnv
from stdiobox.provider.command import Command, Installer
from stdiobox.provider.problems import Node
from stdiobox.refusals import Refusal

# A lock made for the oldest Python that the box runs on serves the later ones too.
OLDEST_PYTHON = "3.11"
QUOTED_CHARACTERS = 1500

Run = Callable[[list[str]], None]


def resolve_lock(command: Command, directory: Path, env: InstallEnv, timeout_seconds: float) -> list[str]:
    """Write the lock files, which name no registry, and return the package's executables. Raises Refusal."""
    with tempfile.TemporaryDirectory(prefix="stdio-box-lock-") as scratch:
        variables = env.within(Path(scratch))

        def run(argv: list[str]) -> None:
            try:
                done = subprocess.run(
                    argv,
                    cwd=directory,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=timeout_seconds,
                )
            except subprocess.TimeoutExpired:
                raise _failed(command, f"it took over {timeout_seconds} seconds.") from None
            if done.returncode:
                said = " ".join(env.mask(done.stderr.decode(errors="replace")).split())
                raise _failed(command, said[-QUOTED_CHARACTERS:])

        if command.kind is Installer.UVX:
            return _python_lock(command, directory, Path(scratch), run)
        return _node_lock(command, directory, run)


def _python_lock(command: Command, directory: Path, scratch: Path, run: Run) -> list[str]:
    (directory / "requirements.in").write_text(f"{command.release}\n")
    uv = [find_uv_bin(), "--no-config", "--quiet", "--color=never", "pip"]
    wheels = ["--only-binary", ":all:", "--python", sys.executable]
    files = ["requirements.in", "-o", command.kind.lock]
    compile_lock = [*uv, "compile", *wheels, "--universal", "--generate-hashes", "--no-header", *files]
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    try:
        run([*compile_lock, "--python-version", OLDEST_PYTHON])
    except Refusal:
        if running == OLDEST_PYTHON:
            raise
        run([*compile_lock, "--python-version", running])
    run([*uv, "install", *wheels, "--no-deps", "--target", str(scratch / "alone"), command.release])
    return sorted(path.name for path in scratch.glob("alone/bin/*"))


def _node_lock(command: Command, directory: Path, run: Run) -> list[str]:
    npm = shutil.which("npm")
    if npm is None:
        raise Refusal("lock_failed", "A Node server needs npm, which is not on PATH.", "Install Node 24.")
    dependencies = {command.package: command.version}
    package = {"name": f"stdio-box-provider-{directory.name}", "private": True, "dependencies": dependencies}
    (directory / "package.json").write_text(json.dumps(package, indent=2) + "\n")
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    run(
        [
            npm,
            "install",
            "--package-lock-only",
            "--lockfile-version=3",
            "--omit-lockfile-registry-resolved",
            "--ignore-scripts",
            *quiet,
        ]
    )
    lock = Node(json.loads((directory / command.kind.lock).read_bytes()))
    return sorted(name for name, _ in lock["packages"][f"node_modules/{command.package}"]["bin"].pairs())


def _failed(command: Command, reason: str) -> Refusal:
    return Refusal(
        "lock_failed",
        f"No lock could be resolved for {command.release}: {reason}",
        "Check the name and the version. For a mirror set BOX_PIP_INDEX_URL or BOX_NPM_REGISTRY; "
        "for a slow one, BOX_INSTALL_TIMEOUT_SECONDS.",
    )
