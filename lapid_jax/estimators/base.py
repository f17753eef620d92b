"""What an estimator is, and the inner problem that it is given."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from lapid_jax.weights import PyTree


class Unroll(NamedTuple):
    """An inner problem that can be run in parts. Each function sees one task, and the meta-learned `weights`."""

    horizon: int
    """Its number of steps."""
    start: Callable[[PyTree, PyTree], PyTree]
    """`start(weights, task)`: the inner state, such as `(params, optimizer_state)`."""
    advance: Callable[[PyTree, PyTree, PyTree, jax.Array | int, int], PyTree]
    """`advance(weights, inner, task, first, steps)`: the state after more steps. `first` may be traced."""
    loss: Callable[[PyTree, PyTree, PyTree], PyTree]
    """`loss(weights, inner, task)`: the outer loss, or with `has_aux`, `(loss, aux)`."""
    has_aux: bool = False

    def judged(self, weights: PyTree, inner: PyTree, task: PyTree) -> tuple[jax.Array, PyTree]:
        """Always `(loss, aux)`."""
        result = self.loss(weights, inner, task)
        return result if self.has_aux else (result, None)

    def whole(self, weights: PyTree, task: PyTree) -> tuple[jax.Array, PyTree]:
        """`judged`, at the horizon."""
        return self.judged(
            weights, self.advance(weights, self.start(weights, task), task, 0, self.horizon), task
        )


class Estimate(NamedTuple):
    """Means over the tasks."""

    gradient: PyTree
    loss: jax.Array
    aux: PyTree


class Observed(NamedTuple):
    """What one task gives beside its surrogate."""

    loss: jax.Array
    aux: PyTree
    state: PyTree = None


class Estimator(NamedTuple):
    """A way to estimate the meta-gradient. It knows nothing of the outer optimizer."""

    surrogate: Callable[[Unroll, PyTree, PyTree, PyTree, jax.Array], tuple[jax.Array, Observed]]
    """`surrogate(unroll, weights, state, task, key)`: a number whose gradient is one task's estimate."""
    begin: Callable[[Unroll, PyTree, PyTree, jax.Array], PyTree] = lambda unroll, weights, task, place: None
    """`begin(unroll, weights, task, place)`: the first state of that place in the batch."""
    looks_inside: bool = False
    """Whether it needs the inner state, and not only the loss at the horizon."""

    def init(self, unroll: Unroll, weights: PyTree, tasks: PyTree) -> PyTree:
        """The state for batches shaped like `tasks`, whose leaves have a row for each task."""
        places = jnp.arange(len(jax.tree.leaves(tasks)[0]))
        return jax.vmap(lambda task, place: self.begin(unroll, weights, task, place))(tasks, places)

    def estimate(
        self, unroll: Unroll, weights: PyTree, state: PyTree, tasks: PyTree, key: jax.Array
    ) -> tuple[Estimate, PyTree]:
        """The estimate from one batch, and the next state. Under `jit`, tasks that are sharded run where they lie."""
        keys = jax.random.split(key, len(jax.tree.leaves(tasks)[0]))

        def mean_surrogate(weights: PyTree) -> tuple[jax.Array, Observed]:
            values, observed = jax.vmap(lambda *each: self.surrogate(unroll, weights, *each))(
                state, tasks, keys
            )
            return values.mean(), observed

        gradient, observed = jax.grad(mean_surrogate, has_aux=True)(weights)
        loss, aux = jax.tree.map(lambda values: values.mean(0), (observed.loss, observed.aux))
        return Estimate(gradient, loss, aux), observed.state


def with_gradient(weights: PyTree, gradient: PyTree) -> jax.Array:
    """A surrogate with that gradient."""
    return optax.tree.vdot(weights, jax.lax.stop_gradient(gradient)).real
