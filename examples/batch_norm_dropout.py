"""Adapts a Flax model with batch normalisation and dropout, and takes the meta-gradient of the rate."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import lapid_jax


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(use_running_average=not training, momentum=0.5)(nn.Dense(32)(x))
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not training)(nn.relu(x)))


network = Network()
support, query = 3 + jax.random.normal(jax.random.key(0), (2, 64, 1))
variables = network.init(jax.random.key(1), support, training=False)


def support_loss(params, stats, key):
    state = {"params": params, "batch_stats": stats}
    outputs, changed = network.apply(
        state, support, training=True, rngs={"dropout": key}, mutable="batch_stats"
    )
    return jnp.mean((outputs - jnp.sin(support)) ** 2), changed["batch_stats"]


def query_loss(rate):
    keys = jax.random.split(jax.random.key(2), 20)  # One for each step.
    params, stats = lapid_jax.adapt(
        support_loss,
        variables["params"],
        lapid_jax.pid(rate),
        inputs=keys,
        model_state=variables["batch_stats"],
    )
    outputs = network.apply({"params": params, "batch_stats": stats}, query, training=False)
    return jnp.mean((outputs - jnp.sin(query)) ** 2)


loss, slope = jax.value_and_grad(query_loss)(0.0002)
print(f"query loss {loss:.3f}, and its slope in the rate {slope:.0f}")
assert slope < 0 and query_loss(0.002) < loss  # A larger rate helps.
