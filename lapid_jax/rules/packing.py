"""A parameter tree as one matrix, so that a rule costs the same few operations however many layers it has.

Written leaf by leaf, LA-PID takes as long to compile as the network that it trains.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax.weights import PyTree


def _reals(leaf: jax.Array) -> jax.Array:
    """A layer as a vector, in which a complex number is two entries."""
    return jnp.stack([leaf.real, leaf.imag]).ravel() if jnp.iscomplexobj(leaf) else jnp.ravel(leaf)


def _like(vector: jax.Array, leaf: jax.Array) -> jax.Array:
    """The inverse of `_reals`, for a vector that may go on."""
    values = vector[: leaf.size]
    if jnp.iscomplexobj(leaf):
        values = values + 1j * vector[leaf.size : 2 * leaf.size]
    return values.reshape(leaf.shape).astype(leaf.dtype)


class Packing:
    """Lays the layers of trees shaped like `like` along rows. Each starts a row and is padded with zeros."""

    def __init__(self, like: PyTree) -> None:
        self._leaves, self._structure = jax.tree.flatten(jax.tree.map(jnp.asarray, like))
        self.count = len(self._leaves)
        self._sizes = np.array([leaf.size * (1 + jnp.iscomplexobj(leaf)) for leaf in self._leaves])
        self._width = max(64, 2 ** math.ceil(math.log2(max(self._sizes.sum(), 1) / 1024)))
        rows = -(-self._sizes // self._width)
        self._padded = rows * self._width
        owner = np.repeat(np.arange(len(rows)), rows)
        self._dtype = jnp.result_type(
            float, *(jnp.finfo(jnp.result_type(leaf, 0.0)).dtype for leaf in self._leaves)
        )
        self._membership = (owner == np.arange(len(rows))[:, None]).astype(self._dtype)
        ends = np.cumsum(self._padded) - self._padded + self._sizes
        self._filled = ends[owner] - self._width * np.arange(len(owner))

    def pack(self, tree: PyTree) -> jax.Array:
        """The matrix of a tree."""
        layers = zip(jax.tree.leaves(tree), self._padded - self._sizes, strict=True)
        flat = jnp.concatenate(
            [jnp.pad(_reals(leaf), (0, extra)) for leaf, extra in layers], dtype=self._dtype
        )
        return flat.reshape(-1, self._width)

    def unpack(self, matrix: jax.Array) -> PyTree:
        """The tree of a matrix, in the original dtypes."""
        parts = zip(jax.lax.split(matrix.ravel(), self._padded.tolist()), self._leaves, strict=True)
        leaves = [_like(part, leaf) for part, leaf in parts]
        return jax.tree.unflatten(self._structure, leaves)

    def total(self, matrix: jax.Array) -> jax.Array:
        """Each layer's sum. The matrix must be zero where it is padded."""
        return jnp.dot(self._membership, matrix.sum(1), precision="highest")

    def mean(self, matrix: jax.Array) -> jax.Array:
        """Each layer's mean."""
        return self.total(matrix) / np.maximum(self._sizes, 1).astype(self._dtype)

    def spread(self, values: jax.Array) -> jax.Array:
        """Turns a last axis with a value for each layer into columns that broadcast against the matrix."""
        return jnp.dot(values, self._membership, precision="highest")[..., None]

    def variance(self, matrix: jax.Array) -> jax.Array:
        """Each layer's variance."""
        centred = matrix - self.spread(self.mean(matrix))
        return self.mean(jnp.where(jnp.arange(self._width) < self._filled[:, None], centred * centred, 0))
