"""Reverse mode within windows, with the inner state carried between them."""

import jax

from lapid_jax.estimators.base import Estimator, Observed, Unroll
from lapid_jax.estimators.windows import Place, Window, first_place, run_window
from lapid_jax.settings import Traits, says
from lapid_jax.weights import PyTree


@says(Traits(ignores=("train.multi_step_loss",)))
def truncated(window: Window = 1) -> Estimator:
    """The gradient of the loss after each window, through that window alone.

    An outer step costs one window. It is biased towards what pays off soon, and the initial weights learn from first
    windows only.
    """

    def begin(unroll: Unroll, weights: PyTree, task: PyTree, place: jax.Array) -> Place:
        return first_place(unroll, window, task, unroll.start(weights, task), place)

    def surrogate(
        unroll: Unroll, weights: PyTree, place: Place, offered: PyTree, key: jax.Array
    ) -> tuple[jax.Array, Observed]:
        task = place.task_or(offered)
        inner, (loss, aux) = run_window(unroll, window, weights, place.inner, task, place.step)
        return loss, Observed(loss, aux, place.after(unroll, window, task, inner, loss))

    return Estimator(surrogate, begin, looks_inside=True)
