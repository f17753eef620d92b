"""Learns PID gains by differentiating through training."""

import jax.numpy as jnp
import optax

import lapid_jax

curvatures = jnp.geomspace(0.1, 10, 20)


def loss(x):
    return jnp.sum(curvatures * x**2) / 2


def log_loss_after_training(log_gains):
    tx = lapid_jax.pid(0.01, *jnp.exp(log_gains))
    return jnp.log(loss(lapid_jax.adapt(loss, jnp.ones(20), tx, steps=30)))


# `adapt` is any optimization loop, so it serves as the outer one too.
start = jnp.zeros(3)
learned = lapid_jax.adapt(log_loss_after_training, start, optax.adam(0.03), steps=200)
before, after = (jnp.exp(log_loss_after_training(gains)) for gains in (start, learned))
print(f"kp, ki, kd = {jnp.exp(learned)}; the loss after 30 steps fell from {before:.3g} to {after:.3g}")
assert after < before / 10
