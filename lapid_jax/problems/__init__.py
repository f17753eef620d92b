"""Problems: how a task is sampled and scored."""

import inspect
from collections.abc import Callable

from ml_collections import ConfigDict

from lapid_jax.config import is_built_in
from lapid_jax.data.sources import SOURCES
from lapid_jax.errors import UserError
from lapid_jax.models import BACKBONES
from lapid_jax.problems.adaptation import RULES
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

__all__ = ["PROBLEMS", "Outcome", "Problem", "Tasks", "Weights", "check_extra"]


def check_extra(config: ConfigDict) -> None:
    """Refuses a key of `extra` that nothing can read, since varying it would seem to show no effect."""
    if config.problem not in PROBLEMS or not is_built_in(PROBLEMS[config.problem]):
        return  # A user's problem reads the config itself.
    pieces = [*RULES.values(), *BACKBONES.values(), *SOURCES.values()]
    named = {name for f in pieces if not is_built_in(f) for name in inspect.signature(f).parameters}
    if unread := sorted(set(config.extra) - named):
        raise UserError(f"no rule, backbone or source of yours has an argument for extra.{unread[0]}")
