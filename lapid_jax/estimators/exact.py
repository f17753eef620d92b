"""The gradient of the loss at the horizon."""

import jax

from lapid_jax.estimators.base import Estimator, Observed, Unroll
from lapid_jax.weights import PyTree


def exact() -> Estimator:
    """Differentiates the whole unroll, by whatever adjoint it uses."""

    def surrogate(
        unroll: Unroll, weights: PyTree, state: None, task: PyTree, key: jax.Array
    ) -> tuple[jax.Array, Observed]:
        loss, aux = unroll.whole(weights, task)
        return loss, Observed(loss, aux)

    return Estimator(surrogate)
