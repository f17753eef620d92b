"""ALFA: a generated rate and weight decay for each layer and step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from lapid_jax.rules import base
from lapid_jax.rules.packing import Packing


def alfa(
    steps: int = 5, learning_rate: float = 0.01, weight_decay: float = 5e-6, detach: bool = True
) -> base.Rule:
    """ALFA: `θ ← (1 − b·B_t)·θ − a·A_t·g`.

    `a` and `b` come from a network on each layer's weight mean and gradient mean, and start at 1.

    Args:
        steps: Rows of the tables `A` and `B`. Later steps reuse the last.
        learning_rate: Where `A` starts.
        weight_decay: Where `B` starts.
        detach: Keep the meta-gradient out of the gradient means, as the method does.

    Returns:
        A `Rule`.
    """

    def init(key: jax.Array, params: Any) -> Any:
        width = 2 * len(jax.tree.leaves(params))
        return {
            "tables": base.step_table(steps, params, [learning_rate, weight_decay]),
            "generator": base.init_network(key, width, width, width),
        }

    def optimizer(learned: Any) -> optax.GradientTransformation:
        def update(grads: Any, params: Any, step: jax.Array) -> Any:
            layers = Packing(grads)
            weight, grad = layers.pack(params), layers.pack(grads)
            seen = jnp.concatenate(
                [layers.mean(weight), layers.mean(jax.lax.stop_gradient(grad) if detach else grad)]
            )
            factors = 1 + base.apply_network(learned["generator"], seen).reshape(2, -1)
            rate, shrink = layers.spread(base.row(learned["tables"], step) * factors)
            return layers.unpack(-rate * grad - shrink * weight)

        return base.counted(update)

    return base.Rule(init, optimizer)
