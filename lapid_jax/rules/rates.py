"""Gradient descent with learned rates."""

import jax
import jax.numpy as jnp
import optax

from lapid_jax.rules.base import Rule, counted, row, savable, step_table
from lapid_jax.rules.layers import layers_of, on_named
from lapid_jax.weights import PyTree


@savable
def layer_rates(steps: int = 5, learning_rate: float = 0.01) -> Rule:
    """The inner rule of MAML++: a rate for each layer and each of `steps`, learned as its logarithm.

    Every rate starts at `learning_rate`. Later steps reuse the last one's.
    """

    def init(key: jax.Array, params: PyTree) -> PyTree:
        return {"layers": layers_of(params), "log_rates": jnp.log(step_table(steps, params, learning_rate))}

    def optimizer(learned: PyTree) -> optax.GradientTransformation:
        def update(grads: PyTree, params: PyTree, step: jax.Array) -> PyTree:
            return [
                -rate * g for rate, g in zip(jnp.exp(row(learned["log_rates"], step)), grads, strict=True)
            ]

        return on_named(learned["layers"], counted(update))

    return Rule(init, optimizer)


@savable
def meta_sgd(learning_rate: float = 0.01) -> Rule:
    """Meta-SGD: a rate of either sign for each parameter, shared by all steps. It starts at `learning_rate`."""

    def optimizer(learned: PyTree) -> optax.GradientTransformation:
        def update(grads: PyTree, params: PyTree, step: jax.Array) -> PyTree:
            return [-rate * g for rate, g in zip(jax.tree.leaves(learned["rates"]), grads, strict=True)]

        return on_named(layers_of(learned["rates"]), counted(update))

    return Rule(lambda key, params: {"rates": optax.tree.full_like(params, learning_rate)}, optimizer)
