"""Meta-trains a Flax NNX model and LA-PID together, on lines of random slope."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import lapid_jax

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(1, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, 1, rngs=rngs))
rule = lapid_jax.rules.lapid(steps=3)


def task_loss(weights, key):
    slope_key, input_key = jax.random.split(key)
    slope, (support, query) = jax.random.normal(slope_key), jax.random.normal(input_key, (2, 10, 1))

    def loss(model, x=support):
        return jnp.mean((model(x) - slope * x) ** 2)

    return loss(lapid_jax.adapt(loss, weights["model"], rule.optimizer(weights["rule"]), steps=3), query)


@jax.jit
def meta_loss(weights, key):
    return jax.vmap(task_loss, (None, 0))(weights, jax.random.split(key, 16)).mean()


start = {"model": model, "rule": rule.init(jax.random.key(0), model)}
keys = jax.random.split(jax.random.key(1), 300)
trained = lapid_jax.adapt(meta_loss, start, optax.adam(0.003), steps=len(keys), inputs=keys)
before, after = (meta_loss(weights, jax.random.key(2)) for weights in (start, trained))
print(f"query loss on new tasks: {before:.3f} before meta-training, {after:.3f} after")
assert after < before / 3
