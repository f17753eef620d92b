"""Finds wrong labels by hypergradient: each example gets a weight, learned so that the fit suits a few trusted ones."""

import jax
import jax.numpy as jnp
import optax

import lapid_jax

keys = jax.random.split(jax.random.key(0), 3)
inputs, truth = jax.random.normal(keys[0], (500, 5)), jax.random.normal(keys[1], (5,))
labels = inputs @ truth > 0
wrong = jax.random.bernoulli(keys[2], 0.3, (400,))
noisy, trusted = (inputs[:400], labels[:400] ^ wrong), (inputs[400:], labels[400:])


def losses(coefficients, x, y):
    return optax.sigmoid_binary_cross_entropy(x @ coefficients, y)


def trusted_loss(logits):
    def loss(coefficients):  # It closes over the weights, and the penalty gives it one minimum.
        return jnp.mean(jax.nn.sigmoid(logits) * losses(coefficients, *noisy)) + 0.001 * jnp.sum(
            coefficients**2
        )

    fitted = lapid_jax.adapt(
        loss, jnp.zeros(5), optax.lbfgs(), steps=15, adjoint=lapid_jax.adjoints.implicit()
    )
    return losses(fitted, *trusted).mean()


logits = lapid_jax.adapt(trusted_loss, jnp.zeros(400), optax.adam(0.2), steps=50)
doubted = logits < 0
print(f"{wrong.sum()} labels are wrong; {doubted.sum()} are doubted, and {(doubted & wrong).sum()} are both")
assert (doubted == wrong).mean() > 0.9
