"""The tables that a config file adds its own pieces to, and the types of those pieces.

| Table | Chosen by | An entry |
|---|---|---|
| `RULES` | `rule.name` | A function from settings to a `Rule` |
| `BACKBONES` | `model.name` | A subclass of `Backbone` |
| `HEADS` | `model.head` | A `Head` |
| `SOURCES` | `data.name` | A function from settings to `{class: images}`, or to such a dict for each split |
| `SAMPLERS` | `data.name`, in regression | A function from a key and a count to inputs and targets |
| `ENVIRONMENTS` | `data.name`, in reinforcement learning | An `Environment` |
| `PROBLEMS` | `problem` | A function `(config, seen, splits)` that gives a `Problem` |
"""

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
