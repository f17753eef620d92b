"""Takes a model apart into what adapts, what changes as it runs, and what does neither."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax.weights import PyTree, merged


class Parts(NamedTuple):
    """A model, which `join(params, state)` puts together again."""

    params: PyTree
    state: PyTree
    join: Callable[[PyTree, PyTree], PyTree]
    state_of: Callable[[PyTree], PyTree] = lambda model: None
    """The state of a joined model, which running it may have changed."""


def _is_module(node: object, library: str) -> bool:
    # Whoever has such a model has imported its library.
    return library in sys.modules and isinstance(node, sys.modules[library].Module)


def _is_float_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _adapts(node: PyTree) -> PyTree:
    if _is_module(node, "equinox"):  # Its Python numbers are settings, such as a dropout rate.
        return jax.tree.map(_is_float_array, node)
    return _is_float_array(node) or isinstance(node, float | complex)


def _of_nnx(model: PyTree) -> Parts:
    nnx = sys.modules["flax.nnx"]

    def adapts(path: object, node: object) -> bool:
        return isinstance(node, nnx.Param) if isinstance(node, nnx.Variable) else _is_float_array(node)

    def as_array(node: PyTree) -> PyTree:  # NNX would take a Python number for a setting.
        return jnp.asarray(node) if isinstance(node, float | complex) else node

    model = jax.tree.map(as_array, model, is_leaf=lambda node: isinstance(node, nnx.Module | nnx.Variable))
    graph, params, state = nnx.split(model, adapts, ...)
    return Parts(
        params,
        state,
        lambda params, state: nnx.merge(graph, params, state, copy=True),
        lambda model: nnx.split(model, adapts, ...)[2],
    )


def parts_of(model: PyTree) -> Parts:
    """NNX's `Param`s adapt, and its other variables are state. Any other floating-point leaf adapts."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: _is_module(node, "flax.nnx"))
    if any(_is_module(node, "flax.nnx") for node in nodes):
        return _of_nnx(model)
    adapts = jax.tree.map(_adapts, model, is_leaf=lambda node: _is_module(node, "equinox"))
    if all(jax.tree.leaves(adapts)):
        return Parts(model, None, lambda params, state: params)
    if not any(jax.tree.leaves(adapts)):
        path, leaf = jax.tree.leaves_with_path(model)[0]
        raise TypeError(
            f"params has no floating-point leaf to adapt: params{jax.tree_util.keystr(path)} is {leaf!r}"
        )
    params = jax.tree.map(lambda leaf, moves: leaf if moves else None, model, adapts)
    rest = jax.tree.map(lambda leaf, moves: None if moves else leaf, model, adapts)
    return Parts(params, None, lambda params, state: merged(params, rest))


def trainable(model: PyTree) -> PyTree:
    """The part of a model that `adapt` changes, which is what its optimizer and a rule's `init` see."""
    return parts_of(model).params
