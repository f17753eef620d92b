"""Flax backbones, heads, and the tuned layers that they share."""

import functools
from collections.abc import Callable

from lapid_jax.models.backbones import Backbone, Conv4, ResNet, ResNet12, WideResNet
from lapid_jax.models.convolution import patches
from lapid_jax.models.layers import Conv, ConvNorm, Norm
from lapid_jax.models.pooling import max_pool
from lapid_jax.models.transformer import Dinov2

BACKBONES: dict[str, Callable[..., Backbone]] = {
    "conv4": Conv4,
    "resnet12": ResNet12,
    "resnet18": ResNet,
    "resnet34": functools.partial(ResNet, depths=(3, 4, 6, 3)),
    "resnet50": functools.partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True),
    "wrn28_10": WideResNet,
    "dinov2_small": Dinov2,
}

__all__ = [
    "BACKBONES",
    "Backbone",
    "Conv",
    "Conv4",
    "ConvNorm",
    "Dinov2",
    "Norm",
    "ResNet",
    "ResNet12",
    "WideResNet",
    "max_pool",
    "patches",
]
