"""A multilayer perceptron as a flat dict, for regression and policies."""

import itertools
from collections.abc import Sequence

import jax

from lapid_jax.models.heads import Arrays, init_linear


def init_perceptron(key: jax.Array, widths: Sequence[int]) -> Arrays:
    """`layer1/kernel`, `layer1/bias` and so on, for those widths from input to output."""
    return {
        f"layer{number}/{name}": array
        for number, shape in enumerate(itertools.pairwise(widths), 1)
        for name, array in init_linear(jax.random.fold_in(key, number), *shape).items()
    }


def perceptron(params: Arrays, x: jax.Array) -> jax.Array:
    """Dense layers with ReLUs between them."""
    for number in range(1, sum(name.endswith("/kernel") for name in params) + 1):
        x = (jax.nn.relu(x) if number > 1 else x) @ params[f"layer{number}/kernel"] + params[
            f"layer{number}/bias"
        ]
    return x
