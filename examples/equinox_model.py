"""Adapts a whole Equinox model, and takes its meta-gradient. Needs `pip install equinox`."""

import equinox as eqx
import jax
import jax.numpy as jnp

import lapid_jax

model = eqx.nn.MLP(1, 1, width_size=16, depth=2, key=jax.random.key(0))
support, query = jax.random.normal(jax.random.key(1), (2, 10, 1))


def error(model, x):
    return jnp.mean((jax.vmap(model)(x) - jnp.sin(x) - 1) ** 2)


def adapted(model):
    return lapid_jax.adapt(lambda current: error(current, support), model, lapid_jax.pid(0.02), steps=5)


loss, gradient = eqx.filter_value_and_grad(lambda model: error(adapted(model), query))(model)
print(f"query loss: {error(model, query):.3f} before adapting, {loss:.3f} after")
assert loss < error(model, query) and gradient.layers[0].weight.any()
