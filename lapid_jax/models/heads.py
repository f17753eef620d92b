"""Linear heads, which differ in how a task's classifier starts and how it scores."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from lapid_jax.weights import Params


class Head(NamedTuple):
    """A task's head is `{"kernel": (features, ways), "bias": (ways,)}`."""

    init: Callable[[jax.Array, int, int], Params]
    """`init(key, features, ways)`: what the outer loop learns."""
    start: Callable[[Params, jax.Array, jax.Array], Params]
    """`start(learned, support_features, one_hot_labels)`: the head before the first inner step."""
    logits: Callable[[Params, Params, jax.Array], jax.Array]
    """`logits(learned, head, features)`."""
    any_ways: bool = True
    """Whether what it learns serves any number of classes."""
    starts_fitted: bool = True
    """Whether it classifies before the first inner step."""


def _nothing(key: jax.Array, features: int, ways: int) -> Params:
    return {}


def _linear(learned: Params, head: Params, features: jax.Array) -> jax.Array:
    return features @ head["kernel"] + head["bias"]


def _class_means(features: jax.Array, one_hot: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The means as columns, and a bias that rules out a label with no example."""
    counts = one_hot.sum(0)
    bias = jnp.where(counts > 0, 0, -1e4).astype(features.dtype)
    return features.T @ one_hot / jnp.maximum(counts, 1), bias


def unit(x: jax.Array, axis: int) -> jax.Array:
    """`x` scaled to length 1 along an axis, with finite derivatives at zero."""
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis, keepdims=True) + 1e-8)


def balanced_loss(logits: jax.Array, one_hot: jax.Array) -> jax.Array:
    """Cross-entropy in which each class weighs the same, however many examples it has."""
    shares = one_hot @ (1 / jnp.maximum(one_hot.sum(0), 1))
    return jnp.average(optax.softmax_cross_entropy(logits, one_hot), weights=shares)


def _start_prototype(learned: Params, features: jax.Array, one_hot: jax.Array) -> Params:
    means, absent = _class_means(features, one_hot)
    return {"kernel": 2 * means, "bias": absent - jnp.sum(means * means, 0)}


def _start_cosine(learned: Params, features: jax.Array, one_hot: jax.Array) -> Params:
    means, absent = _class_means(features, one_hot)
    return {"kernel": unit(means, 0), "bias": absent}


def _cosines(learned: Params, head: Params, features: jax.Array) -> jax.Array:
    return jnp.exp(learned["log_scale"]) * (unit(features, 1) @ unit(head["kernel"], 0)) + head["bias"]


def _start_zero(learned: Params, features: jax.Array, one_hot: jax.Array) -> Params:
    return {"kernel": jnp.zeros((features.shape[1], one_hot.shape[1])), "bias": jnp.zeros(one_hot.shape[1])}


def init_linear(key: jax.Array, features: int, ways: int) -> Params:
    """An ordinary dense layer."""
    return {
        "kernel": jax.nn.initializers.glorot_uniform()(key, (features, ways), float),
        "bias": jnp.zeros(ways),
    }


HEADS = {
    "cosine": Head(
        lambda key, features, ways: {"log_scale": jnp.log(jnp.full((), 10.0, float))}, _start_cosine, _cosines
    ),
    "prototype": Head(_nothing, _start_prototype, _linear),
    # A vector shared by all classes would cancel in the softmax, so zero is the same start with nothing to learn.
    "zero": Head(_nothing, _start_zero, _linear, starts_fitted=False),
    "learned": Head(
        init_linear, lambda learned, features, one_hot: learned, _linear, any_ways=False, starts_fitted=False
    ),
}
