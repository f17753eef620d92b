"""Convolutional backbones, from images to one feature vector each."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax

from lapid_jax.models.convolution import patches
from lapid_jax.models.layers import ConvNorm
from lapid_jax.models.pooling import max_pool, relu_overlapping_pool


class Backbone(nn.Module):
    """A module applied to `prepare(images)`, which a task computes once for all of its inner steps."""

    convolution: str = "auto"
    filters: int = 64
    smallest_image: ClassVar[int] = 1
    bytes_per_pixel: ClassVar[int] = 6000
    """Roughly the memory that one gradient takes, for refusing a support set that cannot fit."""
    remat_above: ClassVar[int] = 2**17
    """Support pixels × inner steps, past which activations are recomputed instead of kept."""

    @nn.nowrap
    def prepare(self, images: jax.Array) -> Any:
        """From `(N, H, W, C)` floats to this module's input."""
        return patches(images)


class Conv4(Backbone):
    """Four blocks of 3×3 convolution, normalisation, leaky ReLU and 2×2 max pooling, flattened."""

    filters: int = 48
    smallest_image = 16
    bytes_per_pixel = 600
    remat_above = 2**19

    @nn.compact
    def __call__(self, x: Any) -> jax.Array:
        for block in range(1, 5):
            layer = ConvNorm(self.filters, convolution=self.convolution, pool=True, name=f"block{block}")
            x = nn.leaky_relu(layer(x))
        return x.transpose(2, 0, 1, 3).reshape(x.shape[2], -1)


class _Block12(nn.Module):
    features: int
    convolution: str

    @nn.compact
    def __call__(self, x: Any) -> jax.Array:
        layer = functools.partial(ConvNorm, self.features, convolution=self.convolution)
        shortcut = layer(size=1, name="shortcut")(getattr(x, "pixels", x))
        y = nn.leaky_relu(layer(name="conv1")(x))
        y = nn.leaky_relu(layer(name="conv2")(y))
        return layer(name="conv3")(y) + shortcut


class ResNet12(Backbone):
    """Four residual blocks of three convolutions, pooled after the first three, then averaged."""

    smallest_image = 8

    @nn.compact
    def __call__(self, x: Any) -> jax.Array:
        for block in range(4):
            x = _Block12(self.filters << block, self.convolution, name=f"block{block + 1}")(x)
            x = nn.leaky_relu(max_pool(x) if block < 3 else x)
        return x.mean((0, 1))


class _Residual(nn.Module):
    features: int
    stride: int
    bottleneck: bool
    convolution: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, stride = self.features, self.stride
        plan = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        y = x
        for number, (features, size, step) in enumerate(plan, 1):
            y = ConvNorm(features, size, step, self.convolution, name=f"conv{number}")(y)
            y = nn.relu(y) if number < len(plan) else y
        if y.shape != x.shape or stride > 1:
            x = ConvNorm(y.shape[-1], 1, stride, self.convolution, name="shortcut")(x)
        return nn.relu(x + y)


class ResNet(Backbone):
    """The ImageNet ResNets of He et al. (2016). The defaults give ResNet-18."""

    bytes_per_pixel = 2000
    depths: Sequence[int] = (2, 2, 2, 2)
    bottleneck: bool = False

    @nn.nowrap
    def prepare(self, images: jax.Array) -> Any:
        return patches(images, size=7, stride=2)

    @nn.compact
    def __call__(self, x: Any) -> jax.Array:
        x = relu_overlapping_pool(ConvNorm(self.filters, 7, 2, self.convolution, name="stem")(x))
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                name = f"block{stage + 1}_{index}"
                x = _Residual(self.filters << stage, stride, self.bottleneck, self.convolution, name=name)(x)
        return x.mean((0, 1))
