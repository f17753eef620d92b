"""Runs a config file, and tells when the code that it defines has changed."""

import ast
import hashlib
import runpy
import sys
from pathlib import Path
from typing import Any

from lapid_jax.errors import UserError

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Lambda)


def run_config_file(path: Path) -> Any:
    """What its `get_config()` returns. Like a script, it may import the modules beside it."""
    if not path.is_file():
        raise UserError(f"the config file {path} does not exist")
    search_path = sys.path
    sys.path = [str(path.absolute().parent), *search_path]
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise UserError(f"{path} must define get_config()")
        return get_config()
    finally:
        sys.path = search_path


def _statements(path: Path, visited: set[Path]) -> list[ast.stmt]:
    """A file's code and that of the neighbours it imports, less `get_config` and the module's docstring."""
    visited.add(path)
    tree = ast.parse(path.read_bytes())
    code = tree.body[bool(ast.get_docstring(tree)) :]
    statements = [node for node in code if getattr(node, "name", "") != "get_config"]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for module in (
                [node.module or ""] if isinstance(node, ast.ImportFrom) else [n.name for n in node.names]
            ):
                neighbour = path.with_name(f"{module}.py")
                if neighbour not in visited and neighbour.is_file():
                    statements += _statements(neighbour, visited)
    return statements


def code_digest(path: Path) -> str:
    """Identifies the code that a file defines, whatever its comments and layout. Empty if it has only settings."""
    statements = _statements(path, set())
    if not any(isinstance(node, _DEFINITIONS) for statement in statements for node in ast.walk(statement)):
        return ""
    return hashlib.sha256("\n".join(map(ast.unparse, statements)).encode()).hexdigest()[:12]
