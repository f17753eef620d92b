"""The meta-step: the outer update, and the guard that keeps divergence out of the weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from lapid_jax.errors import UserError
from lapid_jax.problems import Weights
from lapid_jax.training.feed import Batch, Feed

MAX_STRAIN = 25
"""Training stops when skipped steps lead good ones by this many."""
_EXPLOSION = 1e4


class Outer(NamedTuple):
    """An outer optimizer."""

    init: Callable[[Weights], Any]
    update: Callable[[Weights, Any, Batch, jax.Array], tuple[Weights, Any, jax.Array, jax.Array]]
    """From `(weights, state, batch, step)` to `(weights, state, loss, metric)`."""


class TrainState(NamedTuple):
    """All that the next step depends on."""

    step: jax.Array
    weights: Weights
    optimizer: Any
    first_loss: jax.Array
    strain: jax.Array
    tally: jax.Array
    """Since the last log line: summed loss, summed metric, good steps, skipped steps."""


def learned_part(weights: Weights, settings: ConfigDict) -> Weights:
    """What the outer optimizer changes."""
    return {
        name: part
        for name, part in weights.items()
        if name == "rule" or (settings.learn_init and name != "stats")
    }


def _precondition(muon: float) -> optax.GradientTransformation:
    """Adam, or with `muon`, orthogonalised momentum of that size for convolution kernels and Adam for the rest."""
    if not muon:
        return optax.scale_by_adam()
    as_matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    orthogonal = optax.contrib.scale_by_muon(
        beta=0.9, weight_dimension_numbers=lambda kernels: jax.tree.map(lambda _: as_matrix, kernels)
    )

    def labels(weights: Weights) -> Any:
        return jax.tree.map(
            lambda kernel: "muon" if kernel else "adam", _of_model(weights, lambda x: x.ndim == 4)
        )

    return optax.partition(
        {"muon": optax.chain(orthogonal, optax.scale(muon)), "adam": optax.scale_by_adam()}, labels
    )


def _of_model(weights: Weights, test: Callable[[jax.Array], bool]) -> Any:
    """`test` of each array of the model, and False for the rule's."""
    return {n: jax.tree.map(lambda x, n=n: n != "rule" and test(x), part) for n, part in weights.items()}


def gradient_outer(task_loss: Callable[..., Any], settings: ConfigDict) -> Outer:
    """AdamW or Muon on the mean meta-gradient, with clipping and cosine decay."""
    if settings.final_learning_rate > settings.learning_rate:
        raise UserError(
            f"train.final_learning_rate ({settings.final_learning_rate}) is above train.learning_rate; lower it too"
        )
    total = max(settings.steps, 1)
    direction = optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        _precondition(settings.muon),
        optax.add_decayed_weights(settings.weight_decay, lambda w: _of_model(w, lambda x: x.ndim > 1)),
    )
    cosine = optax.cosine_decay_schedule(settings.learning_rate - settings.final_learning_rate, total)

    def update(weights: Weights, state: Any, batch: Batch, step: jax.Array) -> Any:
        learned = learned_part(weights, settings)
        (loss, outcome), grads = batch.mean_gradient(
            lambda part, task: task_loss(weights | part, task, step / total), learned
        )
        updates, state = direction.update(grads, state, learned)
        rate = settings.final_learning_rate + cosine(step)
        new = weights | optax.apply_updates(learned, optax.tree.scale(-rate, updates))
        if outcome.stats is not None:
            new["stats"] = optax.incremental_update(
                outcome.stats, weights["stats"], jnp.maximum(0.1, 1 / (step + 1))
            )
        return new, state, loss, outcome.metric

    return Outer(lambda weights: direction.init(learned_part(weights, settings)), update)


def initial_state(weights: Weights, outer: Outer) -> TrainState:
    """The state before the first step."""
    zero = jnp.zeros([], jnp.int32)
    return TrainState(zero, weights, outer.init(weights), jnp.zeros([]), zero, jnp.zeros(4))


def compile_steps(outer: Outer, feed: Feed) -> Any:
    """`steps(state, staged, until)`, one program for any number of steps, so that their grouping cannot matter."""

    def steps(state: TrainState, staged: Any, until: jax.Array) -> TrainState:
        def step(state: TrainState) -> TrainState:
            batch = feed.batch(staged, state.step)
            weights, optimizer, loss, metric = outer.update(state.weights, state.optimizer, batch, state.step)
            # A non-finite gradient shows in the optimizer's state, and any such value shows in this sum.
            finite = jnp.isfinite(optax.tree.sum(jax.tree.map(lambda x: x * 0.0, (weights, optimizer, loss))))
            good = finite & ((state.first_loss == 0) | (jnp.abs(loss) < _EXPLOSION * state.first_loss))
            weights, optimizer = optax.tree.where(
                good, (weights, optimizer), (state.weights, state.optimizer)
            )
            return TrainState(
                state.step + 1,
                weights,
                optimizer,
                jnp.where(good & (state.first_loss == 0), jnp.abs(loss) + 1, state.first_loss),
                jnp.maximum(state.strain + jnp.where(good, -1, 1).astype(jnp.int32), 0),
                state.tally + jnp.where(good, jnp.array([loss, metric, 1, 0]), jnp.array([0, 0, 0, 1])),
            )

        return jax.lax.while_loop(lambda s: (s.step < until) & (s.strain < MAX_STRAIN), step, state)

    return feed.compile(steps, donate=True)
