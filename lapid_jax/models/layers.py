"""Flax layers tuned for inner loops. Activations are `(H, W, N, C)`.

Normalisation keeps its statistics in the `"stats"` collection. Applied with `mutable="stats"`, a
model measures them on its input and returns them; given them, it treats every image on its own.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from lapid_jax import backend
from lapid_jax.errors import choose
from lapid_jax.kernels import movement
from lapid_jax.kernels.convolution import Patches, lax_conv, matmul_conv, output_size
from lapid_jax.kernels.pooling import max_pool

EPSILON = 1e-5
Moments = tuple[jax.Array, jax.Array]


def _convolution(method: str) -> Callable[[jax.Array, jax.Array, int], jax.Array]:
    chosen = backend.current().convolution if method == "auto" else method
    return choose("convolution", chosen, {"matmul": matmul_conv, "lax": lax_conv})


def _channel_means(x: jax.Array) -> jax.Array:
    if not backend.current().merges_axes:
        return x.mean((0, 1, 2))
    height, width, batch, channels = x.shape
    by_image = x.reshape(height * width, batch * channels).mean(0)
    return movement.unfused(lambda v: v.reshape(batch, channels).mean(0), by_image)


def _moments(x: jax.Array) -> Moments:
    mean = _channel_means(x)
    return mean, jnp.maximum(_channel_means(x * x) - mean * mean, 0)


def _affine(x: jax.Array, factor: jax.Array, shift: jax.Array) -> jax.Array:
    if not backend.current().merges_axes:
        return x * factor + shift
    height, width, batch, _ = x.shape
    # Tiled beforehand, the loop over a pixel's N·C values needs no remainder and vectorises.
    factor, shift = (movement.unfused(lambda v: jnp.tile(v, batch), v) for v in (factor, shift))
    return (x.reshape(height * width, -1) * factor + shift).reshape(x.shape)


def _scale_and_bias(module: nn.Module, features: int) -> tuple[jax.Array, jax.Array]:
    scale = module.param("scale", nn.initializers.ones, (features,), float)
    return scale, module.param("bias", nn.initializers.zeros, (features,), float)


def _statistics(module: nn.Module, measure: Callable[[], Moments]) -> Moments:
    if module.is_mutable_collection("stats"):
        for name, value in zip(("mean", "variance"), measure(), strict=True):
            module.put_variable("stats", name, value)
    if not module.has_variable("stats", "mean"):
        raise ValueError("pass the 'stats' collection, or apply with mutable='stats' to measure it")
    return module.get_variable("stats", "mean"), module.get_variable("stats", "variance")


class Conv(nn.Module):
    """A bias-free convolution with an odd square kernel and half padding."""

    features: int
    size: int = 3
    stride: int = 1
    convolution: str = "auto"
    """`"matmul"`, `"lax"`, or `"auto"` for the back end's choice."""

    def _kernel(self, x: jax.Array | Patches) -> jax.Array:
        channels = (x.pixels if isinstance(x, Patches) else x).shape[-1]
        shape = (self.size, self.size, channels, self.features)
        return self.param("kernel", nn.initializers.glorot_uniform(), shape, float)

    def _convolve(self, x: jax.Array | Patches, kernel: jax.Array) -> jax.Array:
        convolve = _convolution(self.convolution)
        if not isinstance(x, Patches):
            return convolve(x, kernel, self.stride)
        if convolve is lax_conv:
            return convolve(x.pixels, kernel, self.stride)
        product = x.rows @ kernel.reshape(-1, self.features)
        return product.reshape(*output_size(x.pixels, self.stride), x.pixels.shape[2], self.features)

    @nn.compact
    def __call__(self, x: jax.Array | Patches) -> jax.Array:
        return self._convolve(x, self._kernel(x))


class Norm(nn.Module):
    """Batch normalisation with a learned scale and bias."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale, bias = _scale_and_bias(self, x.shape[-1])
        mean, variance = _statistics(self, lambda: _moments(x))
        factor = scale * jax.lax.rsqrt(variance + EPSILON)
        return _affine(x, factor, bias - mean * factor)


class ConvNorm(Conv):
    """`Conv`, `Norm` and optionally `max_pool`, with fewer passes over the activations."""

    pool: bool = False

    @nn.compact
    def __call__(self, x: jax.Array | Patches) -> jax.Array:
        kernel = self._kernel(x)
        scale, bias = _scale_and_bias(self, self.features)
        # Pooling first leaves a quarter as much to scale. A negative scale would turn the maximum
        # into a minimum, so its sign moves into the kernel.
        sign = jnp.where(scale < 0, -1, 1).astype(scale.dtype) if self.pool else 1
        y = self._convolve(x, kernel * sign)

        def measure() -> Moments:
            if isinstance(x, Patches) and _convolution(self.convolution) is matmul_conv:
                columns = kernel.reshape(-1, self.features)
                spread = jnp.dot(x.covariance, columns, precision="highest")
                return (x.mean[:, None] * columns).sum(0), jnp.maximum((spread * columns).sum(0), 0)
            mean, variance = _moments(y)
            return mean * sign, variance

        mean, variance = _statistics(self, measure)
        factor = scale * jax.lax.rsqrt(variance + EPSILON)
        return _affine(max_pool(y) if self.pool else y, factor * sign, bias - mean * factor)
