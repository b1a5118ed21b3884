"""Code from outside rankstack: in an installed package, or in a Python file that a recipe names as `FILE.py:Class`."""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import EntryPoint, packages_distributions
from importlib.util import find_spec, module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rankstack.core.errors import UserError, unknown
from rankstack.core.files import content_digest, digest

FILE_REFERENCE = re.compile(r"(.+\.py):(\w+)", re.DOTALL)
KEYS_THAT_NAME_CODE = ("task", "name", "kind", "loss")

_distributions = cache(packages_distributions)


def with_files(settings: dict[str, Any], change: Callable[[Path], Path]) -> dict[str, Any]:
    """These settings, with the path in each `FILE.py:Class` changed."""

    def changed(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return with_files(value, change)
        reference = key in KEYS_THAT_NAME_CODE and isinstance(value, str) and FILE_REFERENCE.fullmatch(value)
        return f"{change(Path(reference[1]))}:{reference[2]}" if reference else value

    return {key: changed(key, value) for key, value in settings.items()}


def load_class(file: Path, name: str) -> tuple[Any, str]:
    """A class from a file, and a version that changes with its code, since its author can't be relied on to."""
    if not file.is_file():
        raise UserError(f"{file}: no such file.")
    sources = local_sources(file)
    version = _version(sources)
    if (module := sys.modules.get(module_name := f"rankstack_plugin_{version}")) is None:
        for stale in sources.keys() - {file.stem}:  # another folder's, or from before an edit
            sys.modules.pop(stale, None)
        module = _execute(file, module_name)
    if not hasattr(module, name):
        raise UserError(f"{file}: {unknown('class', name, vars(module))}")
    return getattr(module, name), version


def local_sources(file: Path) -> dict[str, Path]:
    """By module name: the file, and those in its folder that it imports, however indirectly."""
    return _sources(file.stem, lambda package: PathFinder.find_spec(package, [str(file.parent)]))


def package_version(point: EntryPoint) -> str:
    """Of the entry point's module, and every module of the plugin's own that it imports, however indirectly."""

    def find_own(package: str) -> ModuleSpec | None:
        owners = _distributions().get(package)  # an editable install may list none
        is_own = package == point.module.partition(".")[0] or not owners or (point.dist and point.dist.name in owners)
        return find_spec(package) if is_own else None

    return _version(_sources(point.module, find_own))


def _version(sources: dict[str, Path]) -> str:
    return digest({name: content_digest(file) for name, file in sources.items()})


def _execute(file: Path, name: str) -> ModuleType:
    """As for a script, its folder comes first. It stays on the path, for imports inside functions."""
    spec = spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    folder, wrote_bytecode = str(file.parent), sys.dont_write_bytecode
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True  # it would go stale on an edit within the same second
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.append(sys.path.pop(sys.path.index(folder)))
        sys.dont_write_bytecode = wrote_bytecode
    return module


def _sources(first: str, find_own: Callable[[str], ModuleSpec | None]) -> dict[str, Path]:
    def find(name: str) -> ModuleSpec | None:
        """Unlike `find_spec` on a dotted name, this runs no package that the plugin imports only on demand."""
        parent, _, child = name.rpartition(".")
        if parent:
            package = find(parent)
            return package and PathFinder.find_spec(child, list(package.submodule_search_locations or ()))
        is_shared = name in ("rankstack", "__main__") or name in sys.stdlib_module_names
        return None if is_shared and name != first else find_own(name)

    invalidate_caches()
    files, seen, pending = {}, {""}, [first]
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        pending.append(parent)  # importing a module runs its package's __init__
        if (spec := find(name)) and spec.origin and (file := Path(spec.origin)).is_file():
            files[name] = file
            if file.suffix == ".py":
                pending += _imports(file, name if spec.submodule_search_locations else parent)
    return files


def _imports(file: Path, package: str) -> Iterator[str]:
    """Read from the source, so that an import inside a function counts before it has run."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom() if package or not node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)  # each may be a module
            case ast.Call(args=[ast.Constant(str(module)), *_]) if ast.unparse(node.func).endswith("import_module"):
                yield package + module if module.startswith(".") else module
