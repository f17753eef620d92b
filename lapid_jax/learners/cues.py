"""What a support set says about each group of features, for a rule to read. No cue grows with the task."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

MEASURED, LEARNED, OF_TASK = 7, 3, 6
"""How many cues each group has of either kind, and how many the task has."""
# Larger tasks look like the largest of training, and a fixed camera's images like the least varied there.
MOST, _LEAST_VARIETY = 50, -2.0


class Cues(NamedTuple):
    """Numbers near 1 in size."""

    of_groups: jax.Array
    """`(MEASURED, groups)`."""
    of_task: jax.Array


def curvature(grams: jax.Array, shares: jax.Array) -> jax.Array:
    """For each Gram matrix, a bound on the squared error's: the Frobenius norm of its Hessian."""
    shares = shares / jnp.maximum(shares.sum(), 1e-12)
    return jnp.sqrt((grams * grams) @ shares @ shares + 1e-8)


def _mean(values: jax.Array, where: jax.Array) -> jax.Array:
    """For each group. Of nothing it is zero."""
    return jnp.sum(values * where, tuple(range(1, values.ndim))) / jnp.maximum(where.sum(), 1)


def _separation(cosines: jax.Array, labels: jax.Array) -> jax.Array:
    """How much closer images of one class are than those of two, in deviations. Few pairs pull it towards zero."""
    pairs = (labels >= 0) & (labels[:, None] >= 0) & ~jnp.eye(len(labels), dtype=bool)
    same, other = pairs & (labels == labels[:, None]), pairs & (labels != labels[:, None])
    within, between = _mean(cosines, same), _mean(cosines, other)
    deviations = cosines - jnp.where(same, within[:, None, None], between[:, None, None])
    trust = same.sum() / (same.sum() + 8)
    return trust * (within - between) / jnp.sqrt(_mean(deviations**2, pairs) + 1e-3)


def describe(cosines: jax.Array, distances: jax.Array, labels: jax.Array, counts: jax.Array) -> Cues:
    """From each group's cosines between images and their squared distances from the centre, and each class's size."""
    used, ways = labels >= 0, jnp.count_nonzero(counts)
    separation = jnp.arcsinh(_separation(cosines, labels))
    evenness = jnp.log(curvature(cosines, used.astype(cosines.dtype))) + 1.5
    # The centre is made of these images, and so lies nearer to them than to others.
    variety = jnp.log(_mean(distances, used) * counts.sum() / jnp.maximum(counts.sum() - 1, 1) + 1e-4) + 2
    variety += jnp.maximum(_LEAST_VARIETY - variety.mean(), 0)
    size = jnp.log(jnp.minimum(jnp.array([ways, counts.sum() / ways]), MOST)) - 1.5
    own = [
        separation,
        3 * (separation - separation.max()),
        2 * (evenness - evenness.mean()),
        evenness,
        variety,
    ]
    of_groups = jnp.vstack([*own, jnp.tile(size[:, None], len(cosines))])
    summary = [separation.mean(), separation.max(), evenness.mean(), variety.mean()]
    return Cues(of_groups, jnp.hstack([*summary, size]))
