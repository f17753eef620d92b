"""The meta-step, as a pure function: the outer update, and the guard that keeps divergence out of the weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from lapid_jax.outer.base import Batch, Hyperparameters, Outer, Situation
from lapid_jax.training.feed import Feed
from lapid_jax.weights import PyTree, Weights, merged

MAX_STRAIN = 25
_EXPLOSION = 1e4


class TrainState(NamedTuple):
    """All that the next step depends on, beside its tasks and the fixed weights."""

    step: jax.Array
    weights: Weights
    """Those that move, with None in place of the fixed ones."""
    optimizer: PyTree
    estimator: PyTree
    hyperparameters: Hyperparameters
    first_loss: jax.Array
    strain: jax.Array
    """Rises by one at a skipped step, and falls by one at a good step. Training stops at `MAX_STRAIN`."""
    tally: jax.Array
    """Since the last log line: summed loss, summed metric, good steps, skipped steps."""


def _meta_learned(weights: Weights) -> Weights:
    return {name: part for name, part in weights.items() if name != "stats"}


def hyperparameters(outer: Outer, steps: int) -> Hyperparameters:
    """Those of the optimizer, and the length of training."""
    return {
        name: jnp.asarray(x, float) for name, x in (outer.hyperparameters | {"steps": max(steps, 1)}).items()
    }


def initial_state(weights: Weights, fixed: Weights, outer: Outer, steps: int, tasks: PyTree) -> TrainState:
    """The state before the first of `steps`, each of which has a batch shaped like `tasks`."""
    zero, learned = jnp.zeros([], jnp.int32), _meta_learned(weights)
    places = outer.init_estimator(learned, lambda part: merged(weights | part, fixed), tasks)
    numbers = hyperparameters(outer, steps)
    return TrainState(zero, weights, outer.init(learned), places, numbers, jnp.zeros([]), zero, jnp.zeros(4))


def take_step(outer: Outer, state: TrainState, fixed: Weights, batch: Batch) -> TrainState:
    """One outer step. A step that is not finite, or whose loss explodes, is counted and changes no weight."""
    now = Situation(
        batch, lambda part: merged(state.weights | part, fixed), state.hyperparameters, state.step
    )
    learned, optimizer, loss, outcome, places = outer.update(
        _meta_learned(state.weights), state.optimizer, state.estimator, now
    )
    weights = state.weights | learned
    if outcome.stats is not None:
        share = jnp.maximum(0.1, 1 / (state.step + 1))
        weights["stats"] = optax.incremental_update(outcome.stats, weights["stats"], share)
    # A non-finite gradient shows in the optimizer's state, and any such value shows in this sum.
    finite = jnp.isfinite(optax.tree.sum(jax.tree.map(lambda x: x * 0.0, (weights, optimizer, loss))))
    good = finite & ((state.first_loss == 0) | (jnp.abs(loss) < _EXPLOSION * state.first_loss))
    weights, optimizer = optax.tree.where(good, (weights, optimizer), (state.weights, state.optimizer))
    return state._replace(
        step=state.step + 1,
        weights=weights,
        optimizer=optimizer,
        estimator=places,  # Kept even from a bad step, or its tasks would come back for ever.
        first_loss=jnp.where(good & (state.first_loss == 0), jnp.abs(loss) + 1, state.first_loss),
        strain=jnp.maximum(state.strain + jnp.where(good, -1, 1).astype(jnp.int32), 0),
        tally=state.tally + jnp.where(good, jnp.array([loss, outcome.metric, 1, 0]), jnp.array([0, 0, 0, 1])),
    )


def compile_steps(outer: Outer, feed: Feed) -> jax.stages.Wrapped:
    """`steps(state, staged, fixed, until)`: one program for any number of steps, so their grouping cannot matter."""

    def steps(state: TrainState, staged: PyTree, fixed: Weights, until: jax.Array) -> TrainState:
        return jax.lax.while_loop(
            lambda state: (state.step < until) & (state.strain < MAX_STRAIN),
            lambda state: take_step(outer, state, fixed, feed.batch(staged, state.step)),
            state,
        )

    return feed.compile(steps, donate=True)
