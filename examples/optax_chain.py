"""`pid` as an ordinary optimizer, in an optax chain and a training loop of your own."""

import jax
import jax.numpy as jnp
import optax

import lapid_jax

inputs = jax.random.normal(jax.random.key(0), (256, 3))
targets = inputs @ jnp.array([1.0, -2.0, 0.5]) + 3


def loss(params):
    return jnp.mean((inputs @ params["w"] + params["b"] - targets) ** 2)


tx = optax.chain(
    optax.clip_by_global_norm(1.0),
    # A gain is a number, a schedule, or a tree of those.
    lapid_jax.pid(0.02, kp={"w": 1.0, "b": 2.0}, kd=optax.linear_schedule(3.0, 1.0, 100)),
)


@jax.jit
def step(params, state):
    updates, state = tx.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


params = {"w": jnp.zeros(3), "b": jnp.zeros(())}
state = tx.init(params)
for _ in range(200):
    params, state = step(params, state)
print(params)
assert loss(params) < 1e-4
