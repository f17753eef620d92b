"""Persistent evolution strategies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from lapid_jax.estimators.base import Estimator, Observed, Unroll, with_gradient
from lapid_jax.estimators.evolution import NO_DERIVATIVES, Sigma, along, averaged, opposed
from lapid_jax.estimators.windows import Place, Window, first_place, run_window
from lapid_jax.settings import Traits, says
from lapid_jax.weights import PyTree


class Particles(NamedTuple):
    """An opposed pair of unrolls of one task."""

    place: Place
    noise: PyTree
    """The sum of all that they have met."""


@says(Traits(ignores=(*NO_DERIVATIVES, "train.multi_step_loss")))
def persistent(window: Window = 1, sigma: Sigma = 0.01) -> Estimator:
    """Evolution strategies a window at a time, which remember the noise of earlier windows.

    Summed over a task's windows, it is unbiased for the smoothed gradient of the sum of their losses.
    An outer step costs two windows and no derivative, and its variance grows with the number of windows.
    """

    def begin(unroll: Unroll, weights: PyTree, task: PyTree, place: jax.Array) -> Particles:
        pair = jax.tree.map(lambda x: jnp.stack([x, x]), unroll.start(weights, task))
        return Particles(first_place(unroll, window, task, pair, place), optax.tree.zeros_like(weights))

    def surrogate(
        unroll: Unroll, weights: PyTree, state: Particles, offered: PyTree, key: jax.Array
    ) -> tuple[jax.Array, Observed]:
        place, noise = state.place, optax.tree.random_like(key, weights)
        task = place.task_or(offered)
        run = jax.vmap(lambda weights, inner: run_window(unroll, window, weights, inner, task, place.step))
        inner, (losses, aux) = run(opposed(weights, noise, sigma), place.inner)
        total = optax.tree.where(place.step == 0, noise, optax.tree.add(state.noise, noise))
        following = Particles(place.after(unroll, window, task, inner, losses.mean()), total)
        return with_gradient(weights, along(total, losses, sigma)), Observed(
            losses.mean(), averaged(aux), following
        )

    return Estimator(surrogate, begin, looks_inside=True)
