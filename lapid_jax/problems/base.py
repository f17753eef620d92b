"""What the trainer needs to know of a problem."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Weights = dict[str, Any]
"""Everything that a run learns. `"rule"` is the inner rule's part; `"stats"` is averaged, not optimised."""
Seen = Mapping[str, Sequence[str]]
"""The classes that weights have been trained on (`"train"`) and chosen on (`"val"`)."""


class Tasks(NamedTuple):
    """A distribution over tasks."""

    draw: Callable[[jax.Array], Any]
    """From a key to a task, which may refer to rows of `store`."""
    store: np.ndarray | None = None
    load: Callable[[Any, Any], Any] = lambda store, task: task
    """`load(store, drawn)` fetches those rows. It must work on NumPy and JAX arrays, with any leading axes."""


class Outcome(NamedTuple):
    """What a training task gives besides its loss."""

    metric: jax.Array
    stats: Any = None
    """A new observation of `weights["stats"]`."""


class PolicySearch(NamedTuple):
    """A loss that comes from rollouts, and so holds only near the weights that made them."""

    collect: Callable[[Weights, Any], tuple[Any, jax.Array]]
    """`collect(weights, task)` gives the experience, and the metric."""
    distribution: Callable[[Weights, Any], Any]
    """`distribution(weights, experience)`: the adapted policy's, at the final observations."""
    loss: Callable[[Any, Any], jax.Array]
    """`loss(distribution, experience)`."""
    divergence: Callable[[Any, Any, Any], jax.Array]
    """`divergence(old_distribution, new_distribution, experience)`: the mean KL."""


class Problem(NamedTuple):
    """How tasks are sampled and scored. All functions are pure and see one task."""

    metric: str
    higher_is_better: bool
    tasks: Mapping[str, Tasks]
    """For `"train"`, `"val"` and `"test"`."""
    init: Callable[[jax.Array], Weights]
    loss: Callable[[Weights, Any, jax.Array], tuple[jax.Array, Outcome]] | PolicySearch
    """`loss(weights, task, share_of_training_done)`."""
    outputs: Callable[[Weights, Any, bool], jax.Array]
    """`outputs(weights, task, every_step)`: the predictions after each inner step from 0, or just the last."""
    score: Callable[[jax.Array, Any], jax.Array]
    """`score(one_step_of_outputs, task)`: the metric."""
    references: Mapping[str, Callable[[Any], jax.Array]] = {}
    """Scores of methods that learn nothing, on the same tasks."""
    inspect: Callable[[Weights], dict[str, np.ndarray]] = lambda weights: {}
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
