"""Linear heads, which differ in how a task's classifier starts and how it scores."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lapid_jax.weights import Params, PyTree

CONSTANTS = "constants"
"""The part of a task's head that is measured on the support set, and never adapts."""


class Head(NamedTuple):
    """A task's head is `{"kernel": (features, ways), "bias": (ways,)}`, unless it has `for_groups`."""

    init: Callable[[jax.Array, int, int], Params]
    """`init(key, features, ways)`: what the outer loop learns."""
    start: Callable[[Params, jax.Array, jax.Array], PyTree]
    """`start(learned, support_features, one_hot_labels)`: the head before the first inner step."""
    logits: Callable[[Params, Params, jax.Array], jax.Array]
    """`logits(learned, head, features)`."""
    any_ways: bool = True
    """Whether what it learns serves any number of classes."""
    starts_fitted: bool = True
    """Whether it classifies before the first inner step."""
    loss: Callable[[Params, jax.Array, jax.Array], jax.Array] | None = None
    """`loss(head, features, one_hot_labels)`: an inner loss in place of cross-entropy, sized to suit any task."""
    for_groups: "Callable[[Mapping[str, int]], Head] | None" = None
    """The same head with a layer for each group of features, from their names and widths."""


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


def _shares(one_hot: jax.Array) -> jax.Array:
    """Each example's part of its class."""
    return one_hot @ (1 / jnp.maximum(one_hot.sum(0), 1))


def balanced_loss(logits: jax.Array, one_hot: jax.Array) -> jax.Array:
    """Cross-entropy in which each class weighs the same, however many examples it has."""
    return jnp.average(optax.softmax_cross_entropy(logits, one_hot), weights=_shares(one_hot))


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


def _init_scale(key: jax.Array, features: int, ways: int) -> Params:
    return {"log_scale": jnp.log(jnp.full((), 10.0, float))}


def _least_squares(groups: Mapping[str, int]) -> Head:
    """Starts at zero and descends on the squared error. Its curvature is at most 1, whatever the ways and shots."""
    names, borders = list(groups) or ["kernel"], np.cumsum(list(groups.values()), dtype=int)[:-1]

    def centred(features: jax.Array, centre: jax.Array) -> list[jax.Array]:
        return [unit(part, 1) for part in jnp.split(features - centre, borders, 1)]

    def start(learned: Params, features: jax.Array, one_hot: jax.Array) -> PyTree:
        shares = _shares(one_hot) / _shares(one_hot).sum()
        parts = centred(features, centre := shares @ features)
        rows = jnp.sqrt(shares)[:, None] * jnp.hstack(parts)
        # Both products have the Hessian's eigenvalues, and their Frobenius norm bounds the greatest.
        gram = rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows
        kernels = [jnp.zeros((part.shape[1], one_hot.shape[1])) for part in parts]
        constants = {"centre": centre, "factor": (jnp.sum(gram * gram) + 1e-12) ** -0.25}
        return dict(zip(names, kernels, strict=True)) | {CONSTANTS: constants}

    def scores(head: PyTree, features: jax.Array) -> jax.Array:
        parts = centred(features, head[CONSTANTS]["centre"])
        products = [part @ head[name] for name, part in zip(names, parts, strict=True)]
        return head[CONSTANTS]["factor"] * functools.reduce(jnp.add, products)

    def loss(head: Params, features: jax.Array, one_hot: jax.Array) -> jax.Array:
        present = one_hot.max(0)
        errors = scores(head, features) - (one_hot - present / present.sum())
        return jnp.average(jnp.sum(errors * errors, 1), weights=_shares(one_hot)) / 2

    def logits(learned: Params, head: Params, features: jax.Array) -> jax.Array:
        return jnp.exp(learned["log_scale"]) * scores(head, features)

    return Head(_init_scale, start, logits, starts_fitted=False, loss=loss, for_groups=_least_squares)


HEADS = {
    "cosine": Head(_init_scale, _start_cosine, _cosines),
    "least_squares": _least_squares({}),
    "prototype": Head(_nothing, _start_prototype, _linear),
    # A vector shared by all classes would cancel in the softmax, so zero is the same start with nothing to learn.
    "zero": Head(_nothing, _start_zero, _linear, starts_fitted=False),
    "learned": Head(
        init_linear, lambda learned, features, one_hot: learned, _linear, any_ways=False, starts_fitted=False
    ),
}
