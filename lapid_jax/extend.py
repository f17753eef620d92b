"""The tables that a config file adds its own pieces to, and the types of those pieces. See docs/extending.md."""

from lapid_jax.data.sources import SOURCES
from lapid_jax.learners.adaptation import Adaptation
from lapid_jax.models import BACKBONES, Backbone
from lapid_jax.models.heads import HEADS, Head
from lapid_jax.problems import PROBLEMS, Outcome, Problem, Tasks
from lapid_jax.problems.environments import ENVIRONMENTS, Environment
from lapid_jax.problems.regression import SAMPLERS
from lapid_jax.rules import RULES, Rule
from lapid_jax.settings import Change, Setting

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
    "Change",
    "Environment",
    "Head",
    "Outcome",
    "Problem",
    "Rule",
    "Setting",
    "Tasks",
]
