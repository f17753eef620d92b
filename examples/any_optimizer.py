"""Optax's optimizers as the inner rule, with its rate learned by the meta-gradient."""

import functools

import jax
import jax.numpy as jnp
import optax

import lapid_jax

OPTIMIZERS = {
    "nesterov": functools.partial(optax.sgd, momentum=0.9, nesterov=True),
    "adam": optax.adam,
    "adamw": optax.adamw,
    "rmsprop": optax.rmsprop,
    "adagrad": optax.adagrad,
    "lion": optax.lion,
}


def loss(weights):
    return jnp.sum((jax.nn.relu(weights) - 2) ** 2)


def meta_loss(weights, rate, optimizer):
    return loss(lapid_jax.adapt(loss, weights, optimizer(rate), steps=5))


weights = jnp.array([0.5, 1.0, -1.0])  # The last is dead, which puts a zero under Adam's square root.
for name, optimizer in OPTIMIZERS.items():
    of_weights, of_rate = jax.grad(meta_loss, (0, 1))(weights, 0.01, optimizer)
    print(f"{name:9} d/d rate = {of_rate:.2f}")
    assert jnp.isfinite(of_weights).all() and of_rate < 0  # A larger rate would help.
