"""ALFA: a generated rate and weight decay for each layer and step."""

from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from lapid_jax.rules import base
from lapid_jax.rules.layers import layers_of, on_named
from lapid_jax.rules.packing import Packing
from lapid_jax.settings import Setting
from lapid_jax.weights import PyTree


@base.savable
def alfa(
    steps: int = 5,
    learning_rate: float = 0.01,
    weight_decay: Annotated[float, Setting("Where the table of weight decays starts", low=0)] = 5e-6,
    detach: Annotated[bool, Setting("Keep the meta-gradient out of the gradient means, as ALFA does")] = True,
) -> base.Rule:
    """ALFA: `θ ← (1 − b·B_t)·θ − a·A_t·g`.

    `a` and `b` come from a network on each layer's weight mean and gradient mean, and start at 1.
    The tables `A` and `B` have `steps` rows, and later steps reuse the last. `A` starts at `learning_rate`.
    """

    def init(key: jax.Array, params: PyTree) -> PyTree:
        width = 2 * len(jax.tree.leaves(params))
        return {
            "layers": layers_of(params),
            "tables": base.step_table(steps, params, [learning_rate, weight_decay]),
            "generator": base.init_network(key, width, width, width),
        }

    def optimizer(learned: PyTree) -> optax.GradientTransformation:
        def update(grads: PyTree, params: PyTree, step: jax.Array) -> PyTree:
            layers = Packing(grads)
            weight, grad = layers.pack(params), layers.pack(grads)
            seen = jnp.concatenate(
                [layers.mean(weight), layers.mean(jax.lax.stop_gradient(grad) if detach else grad)]
            )
            factors = 1 + base.apply_network(learned["generator"], seen).reshape(2, -1)
            rate, shrink = layers.spread(base.row(learned["tables"], step) * factors)
            return layers.unpack(-rate * grad - shrink * weight)

        return on_named(learned["layers"], base.counted(update))

    return base.Rule(init, optimizer)
