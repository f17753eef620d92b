"""Problems: how a task is sampled and scored."""

from collections.abc import Callable

from lapid_jax.problems.base import Outcome, Problem, Tasks, Weights
from lapid_jax.problems.classification import classification, supervised

PROBLEMS: dict[str, Callable[..., Problem]] = {"classification": classification, "supervised": supervised}

__all__ = ["PROBLEMS", "Outcome", "Problem", "Tasks", "Weights"]
