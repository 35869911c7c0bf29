"""Pack each bridge as a zipapp, for a job whose image has only Python."""

import argparse
import ast
import shutil
import sys
import tempfile
import zipapp
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec, resolve_name
from pathlib import Path

BRIDGES = {
    "tool-mcp-bridge": "stdiobox.bridges.socket_bridge",
    "mcp-http-bridge": "stdiobox.bridges.http_bridge",
}


def build(destination: Path) -> list[Path]:
    destination.mkdir(parents=True, exist_ok=True)
    return [_pack(module, destination / f"{name}.pyz") for name, module in BRIDGES.items()]


def _pack(module: str, target: Path) -> Path:
    files = sources(module)
    with tempfile.TemporaryDirectory() as scratch:
        for inside, source in {**files, **_licences(files)}.items():
            Path(scratch, inside).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, Path(scratch, inside))
        Path(scratch, "__main__.py").write_text(f"from {module} import main\n\nraise SystemExit(main())\n")
        zipapp.create_archive(scratch, target, "/usr/bin/env python3", compressed=True)
    target.chmod(0o755)
    return target


def sources(module: str) -> dict[Path, Path]:
    """Every file outside the standard library that `module` may import, by its path in the archive."""
    found: dict[Path, Path] = {}
    wanted, seen = [module], set()
    while wanted:
        name = wanted.pop()
        if name in seen or not name or name.partition(".")[0] in sys.stdlib_module_names:
            continue
        seen.add(name)
        try:
            spec = find_spec(name)
        except ModuleNotFoundError:
            continue  # `from module import name` named a value, not a submodule.
        if spec is None or spec.origin is None:
            continue
        source = Path(spec.origin)
        if source.suffix != ".py":
            raise SystemExit(f"{module} needs {name}, which is not pure Python and cannot go in a zipapp")
        found[Path(*(spec.parent or "").split("."), source.name)] = source
        wanted += [name.rpartition(".")[0], *_imports(ast.parse(source.read_bytes()), spec.parent)]
    return found


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        # An import in a handler is a fallback for an older Python.
        elif not isinstance(node, ast.ExceptHandler):
            yield from _imports(node, package)


def _licences(files: dict[Path, Path]) -> dict[Path, Path]:
    licences = {Path("licences/stdio-box/LICENSE"): Path(__file__).parent.parent / "LICENSE"}
    for library in {path.parts[0] for path in files} - {"stdiobox"}:
        for file in metadata.files(library) or ():
            if file.name.startswith("LICENSE"):
                licences[Path("licences", library, file.name)] = Path(file.locate())
    return licences


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    print(*build(parser.parse_args().directory), sep="\n")
