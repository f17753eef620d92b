"""Antithetic evolution strategies."""

from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from lapid_jax.estimators.base import Estimator, Observed, Unroll, with_gradient
from lapid_jax.settings import Setting, Traits, says
from lapid_jax.weights import PyTree, named_arrays

Sigma = Annotated[float, Setting("The deviation of the noise on every meta-learned weight", low=1e-12)]
NO_DERIVATIVES = ("adjoint.name", "rule.first_order")


def opposed(weights: PyTree, noise: PyTree, sigma: float) -> PyTree:
    """The weights moved along the noise and against it, stacked, with no derivative."""
    for name, leaf in named_arrays(weights).items():
        # A narrower type rounds the noise away.
        if (dtype := jnp.result_type(leaf)) not in (jnp.float32, jnp.float64):
            raise TypeError(f"evolution strategies need float32 or float64 weights, and {name!r} is {dtype}")
    pair = jax.tree.map(lambda w, e: jnp.stack([w + sigma * e, w - sigma * e]), weights, noise)
    return jax.lax.stop_gradient(pair)


def along(noise: PyTree, losses: jax.Array, sigma: float) -> PyTree:
    """The gradient that an opposed pair's losses suggest."""
    return optax.tree.scale((losses[0] - losses[1]) / (2 * sigma), noise)


def averaged(tree: PyTree) -> PyTree:
    """Over the leading axis."""
    return jax.tree.map(lambda values: values.mean(0), tree)


@says(Traits(ignores=NO_DERIVATIVES))
def evolution(
    sigma: Sigma = 0.01,
    pairs: Annotated[int, Setting("Opposed pairs of unrolls a task", low=1, high=10**6)] = 1,
) -> Estimator:
    """Unbiased for the gradient of the loss at the horizon, smoothed by Gaussian noise on the weights.

    It takes no derivative, so memory does not grow with the horizon, and chaos does not make it explode.
    Each pair costs two whole unrolls, and its variance grows with the number of weights.
    """

    def surrogate(
        unroll: Unroll, weights: PyTree, state: None, task: PyTree, key: jax.Array
    ) -> tuple[jax.Array, Observed]:
        def pair(key: jax.Array) -> tuple[PyTree, Observed]:
            noise = optax.tree.random_like(key, weights)
            losses, aux = jax.vmap(unroll.whole, (0, None))(opposed(weights, noise, sigma), task)
            return along(noise, losses, sigma), averaged(Observed(losses, aux))

        gradient, observed = averaged(jax.lax.map(pair, jax.random.split(key, pairs)))
        return with_gradient(weights, gradient), observed

    return Estimator(surrogate)
