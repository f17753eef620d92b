"""Reptile: the initial weights move towards the adapted ones."""

import jax
import optax

from lapid_jax.estimators.base import Estimator, Observed, Unroll, with_gradient
from lapid_jax.estimators.evolution import NO_DERIVATIVES
from lapid_jax.settings import Traits, says
from lapid_jax.weights import PyTree


@says(Traits(ignores=(*NO_DERIVATIVES, "train.multi_step_loss"), learns_rule=False, learns_unadapted=False))
def reptile() -> Estimator:
    """Takes the start less the end for the gradient of the parameters, which must be the inner state's first item.

    It costs one unroll and no second derivative. It ignores the outer loss, and learns nothing but where to start.
    """

    def surrogate(
        unroll: Unroll, weights: PyTree, state: None, task: PyTree, key: jax.Array
    ) -> tuple[jax.Array, Observed]:
        start = unroll.start(weights, task)
        held, first = jax.lax.stop_gradient((weights, start))
        end = unroll.advance(held, first, task, 0, unroll.horizon)
        return with_gradient(start[0], optax.tree.sub(first[0], end[0])), Observed(
            *unroll.judged(held, end, task)
        )

    return Estimator(surrogate, looks_inside=True)
