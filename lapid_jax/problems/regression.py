"""Few-shot regression, on sinusoids or on any tasks that a function can draw."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from lapid_jax.estimators import Unroll
from lapid_jax.learners.adaptation import (
    Adaptation,
    Differentiation,
    InnerLoop,
    InnerLoss,
    MultiStepLoss,
    blend_step_losses,
)
from lapid_jax.models.perceptron import Perceptron, init_perceptron, perceptron
from lapid_jax.outer.base import Outcome
from lapid_jax.outer.descent import Descent
from lapid_jax.outer.estimation import Estimation
from lapid_jax.problems.base import Problem, Seen, Tasks
from lapid_jax.settings import Change, Group, Traits, says, setting
from lapid_jax.weights import Arrays, Params, PyTree, Weights

Sampler = Callable[[jax.Array, int], tuple[jax.Array, jax.Array]]
"""From a key and a count to that many inputs and targets of one task, as `(count, width)` arrays."""
_SCORED_QUERIES = 100


class Points(NamedTuple):
    """A task: the first `episode.shots` rows are the support set."""

    inputs: jax.Array
    targets: jax.Array
    noise: jax.Array


def sinusoid(key: jax.Array, count: int, frequency_spread: float = 0.0) -> tuple[jax.Array, jax.Array]:
    """`A·sin(f·x − p)`, with `A` in [0.1, 5], `p` in [0, π], `x` in [−5, 5], and `f` within the spread of 1."""
    wave_key, input_key = jax.random.split(key)
    low, high = np.array([0.1, 0, 1 - frequency_spread]), np.array([5, np.pi, 1 + frequency_spread])
    amplitude, phase, frequency = jax.random.uniform(wave_key, (3,), minval=low, maxval=high)
    x = jax.random.uniform(input_key, (count, 1), minval=-5, maxval=5)
    return x, amplitude * jnp.sin(frequency * x - phase)


SAMPLERS: dict[str, Sampler] = {
    "sinusoid": sinusoid,
    "sinusoid_frequency": functools.partial(sinusoid, frequency_spread=0.2),
}


def squared_error(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    """The mean over all entries."""
    return jnp.mean((predictions - targets) ** 2)


@dataclass(frozen=True)
class _Tasks(Group, section="episode"):
    name: str = setting(
        "sinusoid", "The family of functions", Change.EVALUATION, choices=SAMPLERS, key="data.name"
    )
    shots: int = setting(1, "Support points", Change.EVALUATION, low=1, high=1000)
    queries: int = setting(15, "Query points of a training task", low=1, high=1000)
    multi_step_loss: MultiStepLoss = 0.0


@says(
    Traits(
        uses=(_Tasks, Perceptron, InnerLoop, Descent, Differentiation, Estimation),
        ignores=("train.muon", "data.placement"),
    )
)
def regression(
    config: ConfigDict,
    seen: Seen | None = None,
    splits: Collection[str] = (),
    loss_fn: Callable[[jax.Array, jax.Array], jax.Array] = squared_error,
) -> Problem:
    """A perceptron that adapts by `loss_fn`, is meta-trained by it, and is scored by squared error."""
    settings, adaptation, hidden = (
        _Tasks.read(config),
        Adaptation.from_config(config),
        Perceptron.read(config).hidden,
    )
    sample, shots, fade = SAMPLERS[settings.name], settings.shots, settings.multi_step_loss

    def draw(key: jax.Array, queries: int) -> Points:
        task_key, noise_key = jax.random.split(key)
        return Points(*sample(task_key, shots + queries), jax.random.key_data(noise_key))

    def init(key: jax.Array) -> Weights:
        model_key, rule_key = jax.random.split(key)
        like = jax.eval_shape(lambda key: sample(key, 1), key)
        params = init_perceptron(model_key, [like[0].shape[1], *hidden, like[1].shape[1]])
        return {"backbone": params, "rule": adaptation.rule.init(rule_key, adaptation.adapted_part(params))}

    def support_loss(task: Points) -> InnerLoss:
        return lambda params, _: (
            loss_fn(perceptron(params, task.inputs[:shots]), task.targets[:shots]),
            None,
        )

    def outputs(weights: Weights, task: Points, every_step: bool) -> jax.Array:
        def predict(params: Params) -> jax.Array:
            return perceptron(params, task.inputs[shots:])

        params, earlier = adaptation.run(
            weights["rule"],
            weights["backbone"],
            support_loss(task),
            lambda p, _: predict(p) if every_step else None,
            task.noise,
        )
        return jnp.concatenate([earlier, predict(params)[None]]) if every_step else predict(params)[None]

    def score(predictions: jax.Array, task: Points) -> jax.Array:
        return squared_error(predictions, task.targets[shots:])

    def loss(weights: Weights, task: Points, progress: jax.Array) -> tuple[jax.Array, Outcome]:
        predictions = outputs(weights, task, fade > 0)
        losses = jax.vmap(loss_fn, (0, None))(predictions, task.targets[shots:])
        return blend_step_losses(losses, progress, fade), Outcome(score(predictions[-1], task))

    def start(weights: Weights, task: Points) -> PyTree:
        return adaptation.start(weights["rule"], weights["backbone"], task.noise)

    def advance(weights: Weights, inner: PyTree, task: Points, first: jax.Array | int, steps: int) -> PyTree:
        return adaptation.advance(
            weights["rule"], weights["backbone"], support_loss(task), inner, steps, task.noise
        )

    def outer_loss(weights: Weights, inner: PyTree, task: Points) -> tuple[jax.Array, Outcome]:
        predictions = perceptron(weights["backbone"] | inner[0], task.inputs[shots:])
        return loss_fn(predictions, task.targets[shots:]), Outcome(score(predictions, task))

    def inspect(weights: Weights) -> Arrays:
        tasks = jax.vmap(lambda key: draw(key, 300))(jax.random.split(jax.random.key(0), 3))
        fits = jax.jit(jax.vmap(lambda task: outputs(weights, task, True)))(tasks)
        return jax.device_get({"inputs": tasks.inputs, "targets": tasks.targets, "fits": fits})

    scored = Tasks(functools.partial(draw, queries=_SCORED_QUERIES))
    return Problem(
        metric="mse",
        higher_is_better=False,
        tasks={
            "train": Tasks(functools.partial(draw, queries=settings.queries)),
            "val": scored,
            "test": scored,
        },
        init=init,
        loss=loss,
        outputs=outputs,
        score=score,
        inspect=inspect,
        protocol={"queries": _SCORED_QUERIES},
        unroll=Unroll(adaptation.steps, start, advance, outer_loss, has_aux=True),
        backbone="perceptron",
    )
