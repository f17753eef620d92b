"""Inner rules: pure functions from learned parameters to an optax transformation."""

from collections.abc import Callable

from lapid_jax.rules.alfa import alfa
from lapid_jax.rules.base import Rule
from lapid_jax.rules.fixed import fixed, pid, sgd
from lapid_jax.rules.lapid import lapid
from lapid_jax.rules.modgrad import modgrad, scale_by_modgrad
from lapid_jax.rules.rates import layer_rates, meta_sgd
from lapid_jax.settings import Table

BUILT_IN: dict[str, Callable[..., Rule]] = {
    rule.__name__: rule for rule in (lapid, modgrad, alfa, layer_rates, meta_sgd, pid, sgd)
}
RULES = Table("rule", BUILT_IN)

__all__ = [
    "Rule",
    "alfa",
    "fixed",
    "lapid",
    "layer_rates",
    "meta_sgd",
    "modgrad",
    "pid",
    "scale_by_modgrad",
    "sgd",
]
