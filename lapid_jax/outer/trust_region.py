"""TRPO as the outer optimizer, on the policies after adaptation."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from lapid_jax.outer.base import Outcome, Outer, Situation, Update
from lapid_jax.settings import Group, setting
from lapid_jax.weights import PyTree, Weights

_CONJUGATE_STEPS = 10
_DAMPING = 1e-5
_BACKTRACKS = 15
_SHRINK = 0.8


class PolicySearch(NamedTuple):
    """A loss that comes from rollouts, and so holds only near the weights that made them."""

    collect: Callable[[Weights, PyTree], tuple[PyTree, jax.Array]]
    """`collect(weights, task)` gives the experience, and the metric."""
    distribution: Callable[[Weights, PyTree], PyTree]
    """`distribution(weights, experience)`: the adapted policy's, at the final observations."""
    loss: Callable[[PyTree, PyTree], jax.Array]
    """`loss(distribution, experience)`."""
    divergence: Callable[[PyTree, PyTree, PyTree], jax.Array]
    """`divergence(old_distribution, new_distribution, experience)`: the mean KL."""


@dataclass(frozen=True)
class TrustRegion(Group, section="train"):
    """The outer optimizer of a `PolicySearch`."""

    max_kl: float = setting(0.01, "The most that an outer step may change the policy", low=0)

    def on(self, search: PolicySearch) -> Outer:
        """The optimizer of that loss."""
        return Outer(vars(self), lambda learned: (), functools.partial(_update, search))


def _update(search: PolicySearch, learned: Weights, state: PyTree, places: None, now: Situation) -> Update:
    """A natural-gradient step, shortened until it improves the surrogate within `max_kl`, or else none."""
    start, unravel = ravel_pytree(learned)
    max_kl = now.hyperparameters["max_kl"]

    def distribution(flat: jax.Array, experience: PyTree) -> PyTree:
        return search.distribution(now.whole(unravel(flat)), experience)

    def collect(task: PyTree) -> PyTree:
        experience, metric = search.collect(now.whole(learned), task)
        # The linearisation holds the forward pass, which every Fisher product would otherwise repeat.
        old, push = jax.linearize(lambda flat: distribution(flat, experience), start)
        return experience, old, push, metric

    batch = now.batch._replace(tasks=now.batch.map(collect))

    def pull(push: Callable[[jax.Array], PyTree], cotangent: PyTree) -> jax.Array:
        return jax.linear_transpose(push, start)(cotangent)[0]

    def first_look(task: PyTree) -> tuple[jax.Array, ...]:
        experience, old, push, metric = task
        loss, slope = jax.value_and_grad(search.loss)(old, experience)
        return loss, pull(push, slope), metric

    def fisher(vector: jax.Array) -> jax.Array:
        def product(task: PyTree) -> jax.Array:
            experience, old, push, _ = task
            slope = jax.grad(lambda new: search.divergence(old, new, experience))
            return pull(push, jax.jvp(slope, (old,), (push(vector),))[1])

        return batch.mean(product) + _DAMPING * vector

    loss, gradient, metric = batch.mean(first_look)
    direction, _ = jax.scipy.sparse.linalg.cg(fisher, gradient, maxiter=_CONJUGATE_STEPS)
    curvature = direction @ gradient  # For conjugate gradients from zero, this is dᵀ·F·d.
    full_step = -direction * jnp.sqrt(2 * max_kl / (curvature + 1e-12))

    def attempt(search_state: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        tries = search_state[0]

        def measure(task: PyTree) -> tuple[jax.Array, jax.Array]:
            experience, old, _, _ = task
            new = distribution(start + _SHRINK**tries * full_step, experience)
            return search.loss(new, experience), search.divergence(old, new, experience)

        new_loss, divergence = batch.mean(measure)
        return tries + 1, (new_loss < loss) & (divergence <= max_kl)

    tries, accepted = jax.lax.while_loop(
        lambda s: ~s[1] & (s[0] < _BACKTRACKS), attempt, (0, jnp.bool_(False))
    )
    # Multiplied, not selected, so that a non-finite step reaches the trainer's guard and is counted.
    moved = start + accepted * _SHRINK ** (tries - 1) * full_step
    return Update(unravel(moved), state, -metric, Outcome(metric))
