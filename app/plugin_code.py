"""Names a plugin's code by content, since an outsider can't be relied on to raise a version."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import EntryPoint, packages_distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path

from rankstack.core.files import content_digest, digest

_distributions = cache(packages_distributions)


def code_digest(point: EntryPoint) -> str:
    """Of the entry point's module, and every module of the plugin's own that it imports, however indirectly."""
    digests, seen, pending = {}, {""}, [point.module]
    while pending:
        name = pending.pop()
        if name in seen or not _is_own(name, point):
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        pending.append(parent)  # importing a module runs its package's __init__
        if (spec := _find(name)) and spec.origin and (file := Path(spec.origin)).is_file():
            digests[name] = content_digest(file)
            if file.suffix == ".py":
                pending += _imports(file, name if spec.submodule_search_locations else parent)
    return digest(digests)


def _is_own(name: str, point: EntryPoint) -> bool:
    """A module that no distribution lists counts too: an editable install may list none."""
    package = name.partition(".")[0]
    if package == point.module.partition(".")[0]:
        return True
    if package in ("rankstack", "__main__") or package in sys.stdlib_module_names:
        return False
    owners = _distributions().get(package)
    return not owners or bool(point.dist and point.dist.name in owners)


def _find(name: str) -> ModuleSpec | None:
    """Unlike `find_spec` on a dotted name, this runs no package that the plugin imports only on demand."""
    parent, _, child = name.rpartition(".")
    if not parent:
        return find_spec(name)
    package = _find(parent)
    return package and PathFinder.find_spec(child, list(package.submodule_search_locations or ()))


def _imports(file: Path, package: str) -> Iterator[str]:
    """Read from the source, so that an import inside a function counts before it has run."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom() if package or not node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)  # each may be a module
            case ast.Call(args=[ast.Constant(str(module)), *_]) if ast.unparse(node.func).endswith("import_module"):
                yield package + module if module.startswith(".") else module
