"""DINOv2's small vision transformer (Oquab et al., 2023), for its pretrained weights."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax.models.base import Filters
from lapid_jax.models.heads import unit
from lapid_jax.models.readouts import TOKEN, Readout
from lapid_jax.models.staged import Staged
from lapid_jax.settings import Traits, says

_PATCH = 14
_TRAINED_GRID = 37
_HEAD_WIDTH = 64


def _bicubic(source: int, target: int) -> np.ndarray:
    """The matrix of PyTorch's bicubic resize, which these weights expect. JAX's has another kernel."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = np.abs(centres[:, None] - taps)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    return np.einsum("tk,tks->ts", weights, np.eye(source)[taps.clip(0, source - 1).astype(int)])


class _Block(nn.Module):
    token_alone: bool
    """Whether nothing reads its patches, which then serve only as keys and values."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, _, width = x.shape

        def dense(name: str, features: int, values: jax.Array) -> jax.Array:
            rows = values.reshape(batch * values.shape[1], -1)
            return nn.Dense(features, name=name)(rows).reshape(batch, -1, features)

        def heads(name: str, values: jax.Array) -> jax.Array:
            return (
                dense(name, width, values).reshape(*values.shape[:2], -1, _HEAD_WIDTH).transpose(0, 2, 1, 3)
            )

        y = nn.LayerNorm(name="norm1")(x)
        x = x[:, :1] if self.token_alone else x
        query, key, value = heads("query", y[:, : x.shape[1]]), heads("key", y), heads("value", y)
        attention = nn.softmax(jnp.einsum("nhqd,nhkd->nhqk", query / math.sqrt(_HEAD_WIDTH), key))
        y = dense("output", width, (attention @ value).transpose(0, 2, 1, 3))
        x += y * self.param("scale1", nn.initializers.ones, (width,))
        y = dense("fc1", 4 * width, nn.LayerNorm(name="norm2")(x))
        y = dense("fc2", width, y * (0.5 + 0.5 * jax.lax.erf(y / math.sqrt(2))))
        return x + y * self.param("scale2", nn.initializers.ones, (width,))


@says(Traits(ignores=("model.convolution", "extra.depth")))
class Dinov2(Staged):
    """ViT-S/14. The feature is the class token. It has no batch statistics."""

    filters: Filters = 384
    depth: int = 12
    smallest_image = _PATCH
    bytes_per_pixel = 3000
    has_token = True

    @nn.nowrap
    def prepare(self, images: jax.Array) -> jax.Array:
        batch, size, _, channels = images.shape
        grid = size // _PATCH
        cells = images[:, : grid * _PATCH, : grid * _PATCH].reshape(
            batch, grid, _PATCH, grid, _PATCH, channels
        )
        return cells.transpose(0, 1, 3, 2, 4, 5).reshape(batch, grid * grid, -1)

    @nn.nowrap
    def stages(self) -> list[str]:
        return ["embed", *self.blocks(), "norm"]

    @nn.nowrap
    def blocks(self) -> list[str]:
        return [f"block{index + 1}" for index in range(self.depth)]

    @nn.nowrap
    def block_shape(self, block: int, image_size: int) -> tuple[int, int]:
        return image_size // _PATCH, self.filters

    @nn.nowrap
    def stage(self, name: str, x: jax.Array) -> jax.Array:
        if name == "embed":
            return self._tokens(x)
        if name == "norm":
            return nn.LayerNorm(name=name)(x[:, 0])
        patches_read = any(r.block == self.depth and r.kind != TOKEN for r in self.parsed_readouts())
        return _Block(name == self.blocks()[-1] and not patches_read, name=name)(x)

    @nn.nowrap
    def summary(self, x: jax.Array) -> jax.Array:
        return x

    @nn.nowrap
    def read(self, readout: Readout, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x)  # A few tokens are far larger than the rest.
        if readout.kind == TOKEN:
            return unit(x[:, 0], 1)
        side = math.isqrt(x.shape[1] - 1)
        return readout.of(x[:, 1:].reshape(len(x), side, side, -1).transpose(1, 2, 0, 3))

    @nn.nowrap
    def _tokens(self, x: jax.Array) -> jax.Array:
        small, width = nn.initializers.normal(0.02), self.filters
        grid = self.param("positions", small, (_TRAINED_GRID, _TRAINED_GRID, width))
        resize = _bicubic(_TRAINED_GRID, math.isqrt(x.shape[1]))
        positions = jnp.einsum("ah,bw,hwc->abc", resize, resize, grid).reshape(-1, width)
        x = nn.Dense(width, name="embed")(x) + positions
        token = self.param("class_token", small, (width,))
        return jnp.concatenate([jnp.broadcast_to(token, (len(x), 1, width)), x], axis=1)
