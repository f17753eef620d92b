"""Max pooling on `(H, W, N, C)` arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax import backend
from lapid_jax.kernels import movement
from lapid_jax.kernels.convolution import output_size


def _corners(blocks: jax.Array) -> list[jax.Array]:
    return [blocks[:, i, :, j] for i in (0, 1) for j in (0, 1)]


def _winner(blocks: jax.Array) -> jax.Array:
    a, b, c, d = _corners(blocks)
    first, second, third, fourth = np.arange(4, dtype=np.int8)
    top, bottom = jnp.where(a >= b, first, second), jnp.where(c >= d, third, fourth)
    return jnp.where(jnp.maximum(a, b) >= jnp.maximum(c, d), top, bottom)


def _select(blocks: jax.Array, winner: jax.Array) -> jax.Array:
    a, b, c, d = _corners(blocks)
    return jnp.where(winner < 2, jnp.where(winner == 0, a, b), jnp.where(winner == 2, c, d))


def _spread(pooled: jax.Array, winner: jax.Array) -> jax.Array:
    shape = (pooled.shape[0], 2, pooled.shape[1], 2, *pooled.shape[2:])
    corner = 2 * jax.lax.broadcasted_iota(np.int8, shape, 1) + jax.lax.broadcasted_iota(np.int8, shape, 3)
    return jnp.where(winner[:, None, :, None] == corner, pooled[:, None, :, None], 0)


@jax.custom_jvp
def _block_max(blocks: jax.Array) -> jax.Array:
    return movement.isolated(lambda x: functools.reduce(jnp.maximum, _corners(x)), blocks)


@_block_max.defjvp
def _block_max_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    winner = movement.isolated(_winner, jax.lax.stop_gradient(primals[0]))
    return movement.linear(_select, _spread, *primals, winner), movement.linear(
        _select, _spread, *tangents, winner
    )


def max_pool(x: jax.Array) -> jax.Array:
    """2×2 max pooling, which drops an odd last row or column. It keeps one byte a window for gradients."""
    height, width, batch, channels = x.shape
    if min(height, width) < 2:
        raise ValueError(f"cannot pool a {height}×{width} image")
    down, across = height // 2, width // 2
    if not backend.current().merges_axes:
        return _block_max(x[: 2 * down, : 2 * across].reshape(down, 2, across, 2, batch, channels))
    if height % 2 or width % 2:
        x = movement.crop(x, np.arange(height * width).reshape(height, width)[: 2 * down, : 2 * across])
    blocks = x.reshape(down, 2, across, 2, batch * channels)
    return _block_max(blocks).reshape(down, across, batch, channels)


def relu_overlapping_pool(x: jax.Array) -> jax.Array:
    """ReLU, then 3×3 max pooling with stride 2, as in a ResNet's stem."""
    counts = output_size(x, 2)
    # The zero padding cannot win wrongly, since the ReLU clips at zero anyway.
    return jax.nn.relu(movement.windows(x, 3, 2, 1, counts).max(0)).reshape(*counts, *x.shape[2:])
