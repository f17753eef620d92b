"""Problems: how a task is sampled and scored."""

from collections.abc import Callable

from lapid_jax.problems.base import Outcome, Problem, Tasks, Weights
from lapid_jax.problems.classification import classification, supervised
from lapid_jax.problems.regression import regression
from lapid_jax.problems.reinforcement import reinforcement

PROBLEMS: dict[str, Callable[..., Problem]] = {
    "classification": classification,
    "supervised": supervised,
    "regression": regression,
    "reinforcement": reinforcement,
}

__all__ = ["PROBLEMS", "Outcome", "Problem", "Tasks", "Weights"]
