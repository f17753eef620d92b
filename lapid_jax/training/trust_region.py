"""TRPO as the outer optimizer, on the policies after adaptation."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from ml_collections import ConfigDict

from lapid_jax.problems import Weights
from lapid_jax.problems.base import PolicySearch
from lapid_jax.training.feed import Batch
from lapid_jax.training.step import Outer, learned_part

_CONJUGATE_STEPS = 10
_DAMPING = 1e-5
_BACKTRACKS = 15
_SHRINK = 0.8


def trust_region_outer(search: PolicySearch, settings: ConfigDict) -> Outer:
    """A natural-gradient step, shortened until it improves the surrogate within `settings.max_kl`, or else none."""

    def update(weights: Weights, state: Any, batch: Batch, step: jax.Array) -> Any:
        start, unravel = ravel_pytree(learned_part(weights, settings))

        def distribution(flat: jax.Array, experience: Any) -> Any:
            return search.distribution(weights | unravel(flat), experience)

        def collect(task: Any) -> Any:
            experience, metric = search.collect(weights, task)
            # The linearisation holds the forward pass, which every Fisher product would otherwise repeat.
            old, push = jax.linearize(lambda flat: distribution(flat, experience), start)
            return experience, old, push, metric

        batch = batch._replace(tasks=batch.map(collect))

        def pull(push: Any, cotangent: Any) -> jax.Array:
            return jax.linear_transpose(push, start)(cotangent)[0]

        def first_look(task: Any) -> Any:
            experience, old, push, metric = task
            loss, slope = jax.value_and_grad(search.loss)(old, experience)
            return loss, pull(push, slope), metric

        def fisher(vector: jax.Array) -> jax.Array:
            def product(task: Any) -> jax.Array:
                experience, old, push, _ = task
                slope = jax.grad(lambda new: search.divergence(old, new, experience))
                return pull(push, jax.jvp(slope, (old,), (push(vector),))[1])

            return batch.mean(product) + _DAMPING * vector

        loss, gradient, metric = batch.mean(first_look)
        direction, curvature = _conjugate_gradient(fisher, gradient)
        full_step = -direction * jnp.sqrt(2 * settings.max_kl / (curvature + 1e-12))

        def attempt(search_state: tuple[Any, Any]) -> tuple[Any, Any]:
            tries = search_state[0]

            def measure(task: Any) -> Any:
                experience, old, _, _ = task
                new = distribution(start + _SHRINK**tries * full_step, experience)
                return search.loss(new, experience), search.divergence(old, new, experience)

            new_loss, divergence = batch.mean(measure)
            return tries + 1, (new_loss < loss) & (divergence <= settings.max_kl)

        tries, accepted = jax.lax.while_loop(
            lambda s: ~s[1] & (s[0] < _BACKTRACKS), attempt, (0, jnp.bool_(False))
        )
        # Multiplied, not selected, so that a non-finite step reaches the trainer's guard and is counted.
        moved = start + accepted * _SHRINK ** (tries - 1) * full_step
        return weights | unravel(moved), state, -metric, metric

    return Outer(lambda weights: (), update)


def _conjugate_gradient(product: Any, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Roughly `x = A⁻¹·target`, and `xᵀ·A·x`, which for conjugate gradients from zero is `xᵀ·target`."""
    solution, _ = jax.scipy.sparse.linalg.cg(product, target, maxiter=_CONJUGATE_STEPS)
    return solution, solution @ target
