"""Flax backbones, heads, and the tuned layers that they share."""

from lapid_jax.kernels.convolution import patches
from lapid_jax.kernels.pooling import max_pool
from lapid_jax.models.backbones import BACKBONES, Conv4, ResNet, ResNet12, WideResNet
from lapid_jax.models.base import Backbone
from lapid_jax.models.layers import Conv, ConvNorm, Norm
from lapid_jax.models.transformer import Dinov2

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
