"""Trees of weights: their arrays by name, and their fixed and moving parts."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from lapid_jax.errors import UserError

PyTree: TypeAlias = Any
Weights = dict[str, PyTree]
"""Everything that a run learns. `"rule"` is the inner rule's part; `"stats"` is averaged, not optimised."""
Params = dict[str, jax.Array]
Arrays = dict[str, np.ndarray]


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_arrays(tree: PyTree, prefix: str = "") -> Arrays:
    """A tree's leaves by path."""
    return {prefix + _name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def filled(
    like: PyTree, arrays: Mapping[str, np.ndarray], prefix: str = "", any_shape: bool = False
) -> PyTree:
    """The tree of `like`'s structure and shapes, from `named_arrays`."""
    leaves = []
    for name, wanted in named_arrays(like, prefix).items():
        if name not in arrays or not (any_shape or arrays[name].shape == wanted.shape):
            found = f"shape {arrays[name].shape}" if name in arrays else "nothing"
            raise UserError(
                f"the stored weights do not fit these settings or this code: "
                f"{name} needs shape {wanted.shape}, found {found}"
            )
        leaves.append(arrays[name].astype(wanted.dtype))
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def matching(weights: Weights, patterns: Sequence[str]) -> set[str]:
    """The names of the arrays that any pattern matches. A pattern may leave out `backbone/`."""
    return {
        name
        for name in named_arrays(weights)
        for pattern in patterns
        if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"backbone/{pattern}")
    }


def split(weights: Weights, fixed: set[str]) -> tuple[Weights, Weights]:
    """The moving arrays and the `fixed` ones, each in the whole tree with None in place of the others."""
    return (
        jax.tree.map_with_path(lambda path, x: None if _name(path) in fixed else x, weights),
        jax.tree.map_with_path(lambda path, x: x if _name(path) in fixed else None, weights),
    )


def merged(moving: Weights, fixed: Weights) -> Weights:
    """The inverse of `split`."""
    return jax.tree.map(lambda a, b: b if a is None else a, moving, fixed, is_leaf=lambda x: x is None)
