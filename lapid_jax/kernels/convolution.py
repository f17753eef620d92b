"""Convolution on `(H, W, N, C)` arrays, as matrix products or through `lax`.

XLA's CPU kernel gradient is fifty times slower inside a loop than outside one, and the inner
loop is a loop. Matrix products have no such trap, and Winograd's form needs a quarter as many.
"""

import functools

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax import backend
from lapid_jax.kernels import movement

# Interpolation points by tile size. Those for 4 round several times less than the usual 0, ±1, ±2.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 0.5), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def output_size(x: jax.Array, stride: int) -> tuple[int, int]:
    """Height and width after a window of odd size, padded by half of it."""
    return -(-x.shape[0] // stride), -(-x.shape[1] // stride)


def lax_conv(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """XLA's own convolution, with an odd square `(size, size, in, out)` kernel and half padding."""
    padding, dtype = [(len(kernel) // 2,) * 2] * 2, x.dtype
    precision = "default" if backend.casts_convolutions() else None
    if precision:
        x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("HWNC", "HWIO", "HWNC"), precision=precision
    ).astype(dtype)


def matmul_conv(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """The same values as `lax_conv`, to rounding, from matrix products."""
    size, _, channels, features = kernel.shape
    if size == 3 and stride == 1:
        return _winograd(x, kernel)
    counts = output_size(x, stride)
    taps = x if size == stride == 1 else movement.windows(x, size, stride, size // 2, counts)
    products = taps.reshape(size * size, -1, channels) @ kernel.reshape(-1, channels, features)
    return products.sum(0).reshape(*counts, -1, features)


@functools.cache
def _transforms(tile: int) -> tuple[np.ndarray, ...]:
    """Toom-Cook's input, kernel and output matrices, each acting on both axes of a flattened tile."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    return tuple(
        np.kron(m, m) for m in (np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile).T)
    )


def _cost(x: jax.Array, kernel: jax.Array, tile: int) -> float:
    """Multiplications for each input channel, with the cost of moving the transformed kernel."""
    down, across = output_size(x, tile)
    points, features = (tile + 2) ** 2, kernel.shape[-1]
    # A kernel that outgrows the cache costs as much as that many more rows.
    moving = 60 if kernel.size > 2**18 else 10
    return points * (down * across * x.shape[2] * (features + points + tile**2) + moving * features)


def _winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    height, width, batch, channels = x.shape
    tile = min(_POINTS, key=lambda tile: _cost(x, kernel, tile))
    down, across = output_size(x, tile)
    of_input, of_kernel, of_output = _transforms(tile)

    def transform(matrix: np.ndarray, values: jax.Array) -> jax.Array:
        # The transforms cancel large terms, so they never run at reduced precision.
        flat = values.reshape(matrix.shape[1], -1)
        return jnp.dot(matrix.astype(x.dtype), flat, precision="highest")

    points = len(of_input)
    spectrum = transform(of_input, movement.windows(x, tile + 2, tile, 1, (down, across)))
    product = spectrum.reshape(points, -1, channels) @ transform(of_kernel, kernel).reshape(
        points, channels, -1
    )
    tiles = transform(of_output, product).reshape(-1, batch, kernel.shape[-1])
    order = np.arange(len(tiles)).reshape(tile, tile, down, across).transpose(2, 0, 3, 1)
    return movement.crop(tiles, order.reshape(down * tile, across * tile)[:height, :width])


@flax.struct.dataclass
class Patches:
    """Images, with what a first convolution needs of them that no inner step changes."""

    pixels: jax.Array
    """`(H, W, N, C)`."""
    rows: jax.Array
    """One window a row."""
    mean: jax.Array
    covariance: jax.Array
    """With `mean`, gives any kernel's output statistics without a pass over the output."""


def patches(images: jax.Array, size: int = 3, stride: int = 1) -> Patches:
    """Prepares `(N, H, W, C)` images for a first `ConvNorm` of that size and stride."""
    _, height, width, channels = images.shape
    half = [(size // 2,) * 2] * 2

    def taps(planes: jax.Array) -> jax.Array:
        corners = np.ndindex(size, size)
        return jnp.stack([planes[:, i : i + height : stride, j : j + width : stride] for i, j in corners])

    # Channels lead while the windows are cut, so that each copy is a long contiguous run.
    planes = movement.unfused(lambda x: jnp.pad(x.transpose(3, 1, 2, 0), [(0, 0), *half, (0, 0)]), images)
    columns = movement.unfused(taps, planes).reshape(size * size * channels, -1)
    mean, rows = columns.mean(1), movement.unfused(jnp.transpose, columns)
    # Centring one side is enough. With the columns on both sides, XLA's product is up to five times slower.
    covariance = jnp.dot(columns - mean[:, None], rows, precision="highest") / len(rows)
    return Patches(images.transpose(1, 2, 0, 3), rows, mean, covariance)
