"""What the trainer needs to know of a problem."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lapid_jax.estimators import Unroll
from lapid_jax.outer.estimation import TaskLoss
from lapid_jax.outer.trust_region import PolicySearch
from lapid_jax.weights import Arrays, PyTree, Weights

Seen = Mapping[str, Sequence[str]]
"""The classes that weights have been trained on (`"train"`) and chosen on (`"val"`)."""


class Tasks(NamedTuple):
    """A distribution over tasks."""

    draw: Callable[[jax.Array], PyTree]
    """From a key to a task, which may refer to rows of `store`."""
    store: np.ndarray | None = None
    load: Callable[[PyTree, PyTree], PyTree] = lambda store, task: task
    """`load(store, drawn)` fetches those rows. It must work on NumPy and JAX arrays, with any leading axes."""


class Problem(NamedTuple):
    """How tasks are sampled and scored. All functions are pure and see one task."""

    metric: str
    higher_is_better: bool
    tasks: Mapping[str, Tasks]
    """For `"train"`, `"val"` and `"test"`."""
    init: Callable[[jax.Array], Weights]
    loss: TaskLoss | PolicySearch
    """`loss(weights, task, share_of_training_done)`."""
    outputs: Callable[[Weights, PyTree, bool], jax.Array]
    """`outputs(weights, task, every_step)`: the predictions after each inner step from 0, or just the last."""
    score: Callable[[jax.Array, PyTree], jax.Array]
    """`score(one_step_of_outputs, task)`: the metric."""
    references: Mapping[str, Callable[[PyTree], jax.Array]] = {}
    """Scores of methods that learn nothing, on the same tasks."""
    inspect: Callable[[Weights], Arrays] = lambda weights: {}
    """Arrays for the report's figures, saved in the run folder. It runs outside `jit`."""
    protocol: Mapping[str, Any] = {}
    """What a reader of the score needs to know."""
    classes: Mapping[str, Sequence[str]] = {}
    """The names of the `"train"` and `"val"` classes."""
    digest: str = ""
    """Identifies the training and validation data."""
    watch: Callable[[Weights], dict[str, float]] | None = None
    """Numbers to log at each validation. It runs outside `jit`."""
    extra_steps: int = 0
    """How many steps past `rule.steps` the outputs of every step go on for."""
    validation_outputs: Callable[[Weights, PyTree, bool], jax.Array] | None = None
    """A cheaper `outputs` that ranks checkpoints as well."""
    ensemble: int = 1
    """How many of the best checkpoints vote, unless `eval.models` says."""
    fixed: tuple[str, ...] = ()
    """Patterns for the weights that training never changes."""
    unroll: Unroll | None = None
    """`loss` in parts, with an `Outcome` as its aux, for the estimators that need it."""
    recomputes: bool = False
    """Whether it has chosen to recompute the inner steps already."""
    backbone: str = ""
    """What the network is called in a result."""
