"""Adapts an Equinox model's last layer, and takes the meta-gradient of the whole. Needs `pip install equinox`."""

import equinox as eqx
import jax
import jax.numpy as jnp

import lapid_jax

model = eqx.nn.MLP(1, 1, width_size=16, depth=2, key=jax.random.key(0))
support, query = jax.random.normal(jax.random.key(1), (2, 10, 1))


def error(model, x):
    return jnp.mean((jax.vmap(model)(x) - jnp.sin(x) - 1) ** 2)


def adapted(model):
    # `adapt` takes arrays alone. Whatever the loss closes over stays fixed.
    head, static = eqx.partition(model.layers[-1], eqx.is_array)

    def with_head(head):
        return eqx.tree_at(lambda m: m.layers[-1], model, eqx.combine(head, static))

    return with_head(
        lapid_jax.adapt(lambda h: error(with_head(h), support), head, lapid_jax.pid(0.05), steps=5)
    )


loss, gradient = eqx.filter_value_and_grad(lambda model: error(adapted(model), query))(model)
print(f"query loss: {error(model, query):.3f} before adapting, {loss:.3f} after")
assert loss < error(model, query) and gradient.layers[0].weight.any()
