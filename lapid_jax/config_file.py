"""Runs a config file, and tells when the code that it defines has changed."""

import ast
import hashlib
import importlib.util
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

from lapid_jax.errors import UserError


def _imported(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _package_files(folder: Path) -> list[Path]:
    """None for a plain folder that has an installed package's name, such as its clone: Python passes over it."""
    if not folder.is_dir():
        return []
    installed = getattr(importlib.util.find_spec(folder.name), "origin", None)
    return sorted(folder.rglob("*.py")) if (folder / "__init__.py").exists() or not installed else []


def _sources(path: Path) -> dict[Path, ast.Module]:
    """The file, and the modules and packages beside it that it imports, directly or not."""
    trees: dict[Path, ast.Module] = {}
    waiting = [path]
    while waiting:
        if (file := waiting.pop()) not in trees and file.is_file():
            trees[file] = ast.parse(file.read_bytes(), file)
            for name in sorted(set(_imported(trees[file])) - {__package__}):
                waiting += [path.with_name(f"{name}.py"), *_package_files(path.with_name(name))]
    return trees


def run_config_file(path: Path) -> object:
    """What its `get_config()` returns. Like a script, it may import the modules beside it."""
    if not path.is_file():
        raise UserError(f"the config file {path} does not exist")
    beside = _sources(path).keys() - {path}
    if neighbours := {file.relative_to(path.parent).parts[0].removesuffix(".py") for file in beside}:
        sys.path.insert(0, str(path.absolute().parent))
        # Loaded afresh, so that the code which runs is the code which the digest describes.
        for name in [name for name in sys.modules if name.partition(".")[0] in neighbours]:
            del sys.modules[name]
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise UserError(f"{path} must define get_config()")
    return get_config()


def _is_code(node: ast.AST) -> bool:
    """A definition, or an entry put into a table."""
    stores = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    return stores or isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda)


def _matters(statement: ast.stmt) -> bool:
    """Whether it can change what the file's pieces compute."""
    plain_import = isinstance(statement, ast.Import) and not any(alias.asname for alias in statement.names)
    return not plain_import and not ast.unparse(statement).startswith(("def get_config(", "if __name__ == "))


def code_digest(path: Path) -> str:
    """Identifies a file's code apart from `get_config`, whatever its comments. Empty if it has only settings."""
    statements: list[ast.stmt] = []
    for tree in _sources(path).values():
        after_docstring = tree.body[1:] if ast.get_docstring(tree) else tree.body
        statements += filter(_matters, after_docstring)
    if not any(_is_code(node) for statement in statements for node in ast.walk(statement)):
        return ""
    return hashlib.sha256("\n".join(map(ast.unparse, statements)).encode()).hexdigest()[:12]
