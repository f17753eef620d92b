"""The tables that a config file adds its own pieces to, and the types of those pieces. See docs/extending.md."""

from lapid_jax.data.sources import SOURCES
from lapid_jax.models import BACKBONES, Backbone
from lapid_jax.models.heads import HEADS, Head
from lapid_jax.problems import PROBLEMS, Outcome, Problem, Tasks
from lapid_jax.problems.adaptation import RULES, Adaptation
from lapid_jax.problems.environments import ENVIRONMENTS, Environment
from lapid_jax.problems.regression import SAMPLERS
from lapid_jax.rules import Rule

__all__ = [
    "BACKBONES",
    "ENVIRONMENTS",
    "HEADS",
    "PROBLEMS",
    "RULES",
    "SAMPLERS",
    "SOURCES",
    "Adaptation",
    "Backbone",
    "Environment",
    "Head",
    "Outcome",
    "Problem",
    "Rule",
    "Tasks",
]
