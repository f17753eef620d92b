"""A multilayer perceptron as a flat dict, for regression and policies."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from lapid_jax.models.heads import init_linear
from lapid_jax.settings import Group, setting
from lapid_jax.weights import Params


@dataclass(frozen=True)
class Perceptron(Group, section="model"):
    """The network of a problem without images."""

    name: str = setting("perceptron", "The network", choices=("perceptron",))
    hidden: tuple[int, ...] = setting((40, 40), "Its widths", low=1, high=100_000)


def init_perceptron(key: jax.Array, widths: Sequence[int]) -> Params:
    """`layer1/kernel`, `layer1/bias` and so on, for those widths from input to output."""
    return {
        f"layer{number}/{name}": array
        for number, shape in enumerate(itertools.pairwise(widths), 1)
        for name, array in init_linear(jax.random.fold_in(key, number), *shape).items()
    }


def perceptron(params: Params, x: jax.Array) -> jax.Array:
    """Dense layers with ReLUs between them."""
    for number in range(1, sum(name.endswith("/kernel") for name in params) + 1):
        x = jax.nn.relu(x) if number > 1 else x
        x = x @ params[f"layer{number}/kernel"] + params[f"layer{number}/bias"]
    return x
