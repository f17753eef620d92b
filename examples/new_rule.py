"""A new optimizer: momentum on softly clipped gradients, with a learned rate for each layer.

python examples/new_rule.py                  # checks it
lapid train --config examples/new_rule.py    # meta-trains it
"""

import jax
import jax.numpy as jnp
import optax

from lapid_jax.extend import RULES, Rule
from lapid_jax.rules.checks import CHECKS


def soft_clip(learning_rate, limit=1.0):
    def init(key, params):
        return jax.tree.map(lambda layer: jnp.log(jnp.full((), learning_rate, float)), params)

    def optimizer(log_rates):
        def scale(grads, params):
            return jax.tree.map(lambda g, r: -jnp.exp(r) * limit * jnp.tanh(g / limit), grads, log_rates)

        return optax.chain(optax.stateless(scale), optax.trace(0.9))

    return Rule(init, optimizer)


RULES["soft_clip"] = soft_clip


def get_config():
    return {"base": "glyphs", "rule.name": "soft_clip", "extra.limit": 0.5}


if __name__ == "__main__":
    for name, check in CHECKS.items():
        check(soft_clip(0.01))
        print(name, "passed")
