"""Problems: how a task is sampled and scored."""

from collections.abc import Callable

from lapid_jax.outer.base import Outcome
from lapid_jax.problems.base import Problem, Tasks
from lapid_jax.problems.classification import classification, supervised
from lapid_jax.problems.features import features
from lapid_jax.problems.regression import regression
from lapid_jax.problems.reinforcement import reinforcement

PROBLEMS: dict[str, Callable[..., Problem]] = {
    problem.__name__: problem for problem in (classification, supervised, features, regression, reinforcement)
}

__all__ = ["PROBLEMS", "Outcome", "Problem", "Tasks"]
