"""A second loss for a backbone: telling which way up an image is (Gidaris et al., 2019)."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax.models.heads import balanced_loss
from lapid_jax.rules.base import apply_network, init_network
from lapid_jax.weights import Params

_HIDDEN = 256
_SHARE = 0.1
"""Of a task's images, how many are also shown in each of the three other orientations."""


def init_turns(key: jax.Array, features: int) -> Params:
    """The network that reads an orientation from features. Only training uses it."""
    return init_network(key, features, _HIDDEN, 4)


def turned(images: jax.Array) -> jax.Array:
    """Images from all over the batch: a third after one quarter turn, a third after two, a third after three."""
    rows = np.linspace(0, len(images) - 1, 3 * math.ceil(_SHARE * len(images))).astype(int)
    return jnp.concatenate([jnp.rot90(images[rows[k::3]], k + 1, (1, 2)) for k in range(3)])


def turn_loss(network: Params, upright: jax.Array, others: jax.Array) -> jax.Array:
    """Of the features of a batch, and of those of `turned`."""
    labels = np.repeat(np.arange(4), [len(upright), *[len(others) // 3] * 3])
    features = jnp.concatenate([upright, others])
    logits = apply_network(network, jax.nn.standardize(features - features.mean(0)))
    return balanced_loss(logits, jax.nn.one_hot(labels, 4))
