"""Features read from any depth of a network, whose activations are `(H, W, N, C)`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax.errors import UserError
from lapid_jax.models.heads import unit


def flattened(x: jax.Array) -> jax.Array:
    """A row for each image."""
    return x.transpose(2, 0, 1, 3).reshape(x.shape[2], -1)


def _cells(size: int, grid: int) -> np.ndarray:
    """The share of each of `size` pixels in each of `grid` equal cells. A pixel on a border is divided."""
    return np.repeat(np.eye(size), grid, 0).reshape(grid, size, size).mean(1)


class Readout(NamedTuple):
    """A block's activations, averaged on a grid."""

    block: int
    grid: int

    @property
    def name(self) -> str:
        """As a config writes it."""
        return f"{self.block}x{self.grid}"

    def of(self, x: jax.Array) -> jax.Array:
        """A row of length 1 for each image. A map that is no finer than the grid stays as it is."""
        if len(x) > self.grid:
            cells = _cells(len(x), self.grid)
            averages = np.kron(cells, cells).astype(x.dtype) @ x.reshape(len(x) ** 2, -1)
            x = jnp.reshape(averages, (self.grid, self.grid, *x.shape[2:]))
        return unit(flattened(x), 1)


def parse_readouts(names: Sequence[str], blocks: int) -> list[Readout]:
    """In the order of their names, which is that of a head's layers."""
    for name in names:
        if not re.fullmatch(rf"[1-{blocks}]x[1-9]\d?", name):
            raise UserError(
                f"each of model.readouts must be a block from 1 to {blocks} and a grid, as in 3x2; got {name!r}"
            )
    return [Readout(*map(int, name.split("x"))) for name in sorted(set(names))]
