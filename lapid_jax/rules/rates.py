"""Gradient descent with learned rates."""

import jax
import jax.numpy as jnp
import optax

from lapid_jax.rules.base import Rule, counted, row, step_table
from lapid_jax.weights import PyTree


def layer_rates(steps: int = 5, learning_rate: float = 0.01) -> Rule:
    """The inner rule of MAML++: a rate for each layer and each of `steps`, learned as its logarithm.

    Every rate starts at `learning_rate`. Later steps reuse the last one's.
    """

    def optimizer(learned: PyTree) -> optax.GradientTransformation:
        def update(grads: PyTree, params: PyTree, step: jax.Array) -> PyTree:
            rates = jnp.exp(row(learned["log_rates"], step))
            layers, structure = jax.tree.flatten(grads)
            return jax.tree.unflatten(structure, [-rate * g for rate, g in zip(rates, layers, strict=True)])

        return counted(update)

    return Rule(
        lambda key, params: {"log_rates": jnp.log(step_table(steps, params, learning_rate))}, optimizer
    )


def meta_sgd(learning_rate: float = 0.01) -> Rule:
    """Meta-SGD: a rate of either sign for each parameter, shared by all steps. It starts at `learning_rate`."""

    def optimizer(learned: PyTree) -> optax.GradientTransformation:
        return counted(lambda grads, params, step: jax.tree.map(lambda r, g: -r * g, learned["rates"], grads))

    return Rule(lambda key, params: {"rates": optax.tree.full_like(params, learning_rate)}, optimizer)
