"""The built-in backbones, from images to one feature vector each."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated

import flax.linen as nn
import jax

from lapid_jax.kernels.convolution import Patches, patches
from lapid_jax.kernels.pooling import max_pool, relu_overlapping_pool
from lapid_jax.models.base import Backbone, Filters
from lapid_jax.models.layers import Conv, ConvNorm, Norm
from lapid_jax.models.readouts import flattened
from lapid_jax.models.staged import Staged
from lapid_jax.models.transformer import Dinov2
from lapid_jax.settings import Setting, Table, Traits, says
from lapid_jax.weights import PyTree

_FOUR_BLOCKS = ["block1", "block2", "block3", "block4"]
_NAMED_BY_DEPTH = Traits(ignores=("extra.depths", "extra.bottleneck"))


class Conv4(Staged):
    """Four blocks of 3×3 convolution, normalisation, 2×2 max pooling and an activation. The last is flattened."""

    filters: Filters = 48
    activation: Annotated[str, Setting("After each block", choices=("leaky_relu", "gelu"))] = "leaky_relu"
    smallest_image = 16
    bytes_per_pixel = 600
    remat_above = 2**19

    @nn.nowrap
    def stages(self) -> list[str]:
        return _FOUR_BLOCKS

    @nn.nowrap
    def stage(self, name: str, x: PyTree) -> jax.Array:
        layer = ConvNorm(self.filters, convolution=self.convolution, pool=True, name=name)
        return getattr(nn, self.activation)(layer(x))

    @nn.nowrap
    def summary(self, x: jax.Array) -> jax.Array:
        return flattened(x)

    @nn.nowrap
    def block_shape(self, block: int, image_size: int) -> tuple[int, int]:
        return image_size >> block, self.filters


class _Block12(nn.Module):
    features: int
    convolution: str

    @nn.compact
    def __call__(self, x: PyTree) -> jax.Array:
        layer = functools.partial(ConvNorm, self.features, convolution=self.convolution)
        shortcut = layer(size=1, name="shortcut")(x.pixels if isinstance(x, Patches) else x)
        y = nn.leaky_relu(layer(name="conv1")(x))
        y = nn.leaky_relu(layer(name="conv2")(y))
        return layer(name="conv3")(y) + shortcut


class ResNet12(Staged):
    """Four residual blocks of three convolutions, pooled after the first three, then averaged."""

    smallest_image = 8
    bytes_per_pixel = 6000

    @nn.nowrap
    def stages(self) -> list[str]:
        return _FOUR_BLOCKS

    @nn.nowrap
    def stage(self, name: str, x: PyTree) -> jax.Array:
        block = _FOUR_BLOCKS.index(name)
        x = _Block12(self.filters << block, self.convolution, name=name)(x)
        return nn.leaky_relu(max_pool(x) if block < 3 else x)

    @nn.nowrap
    def block_shape(self, block: int, image_size: int) -> tuple[int, int]:
        return image_size >> min(block, 3), self.filters << (block - 1)


def _residual_plan(filters: int, depths: Sequence[int]) -> dict[str, tuple[int, int]]:
    """Each block's width and stride. Every group after the first doubles one and starts with the other at 2."""
    return {
        f"block{group + 1}_{index}": (filters << group, 2 if group and not index else 1)
        for group, depth in enumerate(depths)
        for index in range(depth)
    }


def _group_ends(depths: Sequence[int]) -> list[str]:
    return [f"block{group + 1}_{depth - 1}" for group, depth in enumerate(depths)]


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


@says(_NAMED_BY_DEPTH)
class ResNet(Staged):
    """The ImageNet ResNets of He et al. (2016). The defaults give ResNet-18."""

    bytes_per_pixel = 2000
    remat_above = 3 * Backbone.remat_above  # A third of the memory for each pixel.
    depths: Sequence[int] = (2, 2, 2, 2)
    bottleneck: bool = False

    @nn.nowrap
    def prepare(self, images: jax.Array) -> Patches:
        return patches(images, size=7, stride=2)

    @nn.nowrap
    def stages(self) -> list[str]:
        return ["stem", *_residual_plan(self.filters, self.depths)]

    @nn.nowrap
    def stage(self, name: str, x: PyTree) -> jax.Array:
        if name == "stem":
            return relu_overlapping_pool(ConvNorm(self.filters, 7, 2, self.convolution, name=name)(x))
        width, stride = _residual_plan(self.filters, self.depths)[name]
        return _Residual(width, stride, self.bottleneck, self.convolution, name=name)(x)

    @nn.nowrap
    def blocks(self) -> list[str]:
        return _group_ends(self.depths)

    @nn.nowrap
    def block_shape(self, block: int, image_size: int) -> tuple[int, int]:
        return math.ceil(image_size / 2 ** (block + 1)), self.filters << (block - 1 + 2 * self.bottleneck)


class _PreActivated(nn.Module):
    features: int
    stride: int
    convolution: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        activated = nn.relu(Norm(name="norm")(x))
        y = nn.relu(ConvNorm(self.features, 3, self.stride, self.convolution, name="conv1")(activated))
        if y.shape != x.shape:
            x = Conv(self.features, 1, self.stride, self.convolution, name="shortcut")(activated)
        return x + Conv(self.features, convolution=self.convolution, name="conv2")(y)


@says(_NAMED_BY_DEPTH)
class WideResNet(Staged):
    """WRN-28-10 (Zagoruyko and Komodakis, 2016), without dropout."""

    filters: Filters = 160
    depths: Sequence[int] = (4, 4, 4)
    bytes_per_pixel = 50_000
    remat_above = 2**13

    @nn.nowrap
    def stages(self) -> list[str]:
        return ["stem", *_residual_plan(self.filters, self.depths), "norm"]

    @nn.nowrap
    def stage(self, name: str, x: PyTree) -> jax.Array:
        if name == "stem":
            return Conv(16, convolution=self.convolution, name=name)(x)
        if name == "norm":
            return nn.relu(Norm(name=name)(x))
        return _PreActivated(*_residual_plan(self.filters, self.depths)[name], self.convolution, name=name)(x)

    @nn.nowrap
    def blocks(self) -> list[str]:
        return _group_ends(self.depths)

    @nn.nowrap
    def block_shape(self, block: int, image_size: int) -> tuple[int, int]:
        return math.ceil(image_size / 2 ** (block - 1)), self.filters << (block - 1)


BACKBONES: Table[Backbone] = Table(
    "model",
    {
        "conv4": Conv4,
        "resnet12": ResNet12,
        "resnet18": ResNet,
        "resnet34": functools.partial(ResNet, depths=(3, 4, 6, 3)),
        "resnet50": functools.partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True),
        "wrn28_10": WideResNet,
        "dinov2_small": Dinov2,
    },
    shares=False,  # A field of a user's that is called `head` or `norm` means something else.
)
