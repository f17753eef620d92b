"""Features read from any depth of a network, whose activations are `(H, W, N, C)`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax.errors import UserError
from lapid_jax.models.heads import unit

TOKEN = "cls"


def flattened(x: jax.Array) -> jax.Array:
    """A row for each image."""
    return x.transpose(2, 0, 1, 3).reshape(x.shape[2], -1)


def _cells(size: int, grid: int) -> np.ndarray:
    """The share of each of `size` pixels in each of `grid` equal cells. A pixel on a border is divided."""
    return np.repeat(np.eye(size), grid, 0).reshape(grid, size, size).mean(1)


def _averaged(x: jax.Array, grid: int) -> jax.Array:
    if len(x) <= grid:
        return x
    cells = _cells(len(x), grid)
    averages = np.kron(cells, cells).astype(x.dtype) @ x.reshape(len(x) ** 2, -1)
    return jnp.reshape(averages, (grid, grid, *x.shape[2:]))


class Readout(NamedTuple):
    """A summary of one block's activations."""

    block: int
    kind: str
    """`xG` for averages on a G×G grid, each channel's `max` or `std`, or a transformer's class token, `cls`."""

    @property
    def name(self) -> str:
        """As a config writes it."""
        return f"{self.block}{self.kind}"

    def width(self, side: int, channels: int) -> int:
        """How many numbers it gives of a map of that shape."""
        return channels * (min(int(self.kind[1:]), side) ** 2 if self.kind.startswith("x") else 1)

    def of(self, x: jax.Array) -> jax.Array:
        """A row of length 1 for each image. A map that is no finer than the grid stays as it is."""
        if self.kind.startswith("x"):
            return unit(flattened(_averaged(x, int(self.kind[1:]))), 1)
        if self.kind == "std":  # The floor keeps the derivative finite in a constant channel.
            return unit(jnp.sqrt(x.var((0, 1)) + 1e-6), 1)
        return unit(x.max((0, 1)), 1)


def parse_readouts(names: Sequence[str], blocks: int, has_token: bool) -> list[Readout]:
    """In the order of their names, which is that of a head's layers."""
    words, readouts = ["max", "std", *[TOKEN] * has_token], []
    for name in sorted(set(names)):
        match = re.fullmatch(rf"([1-9]\d?)(x[1-9]\d?|{'|'.join(words)})", name)
        if not match or int(match[1]) > blocks:
            raise UserError(
                f"each of model.readouts must be a block from 1 to {blocks}, then a grid as in 3x2 "
                f"or one of {', '.join(words)}; got {name!r}"
            )
        readouts.append(Readout(int(match[1]), match[2]))
    return readouts
