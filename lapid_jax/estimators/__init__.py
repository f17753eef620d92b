"""Ways to turn tasks into a meta-gradient, for horizons too long or too rough to differentiate whole."""

from lapid_jax.estimators.base import Estimate, Estimator, Unroll
from lapid_jax.estimators.evolution import evolution
from lapid_jax.estimators.exact import exact
from lapid_jax.estimators.persistent import persistent
from lapid_jax.estimators.reptile import reptile
from lapid_jax.estimators.truncated import truncated

__all__ = ["Estimate", "Estimator", "Unroll", "evolution", "exact", "persistent", "reptile", "truncated"]
