"""What an outer optimizer is, and the batch of tasks that it is given."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from lapid_jax.weights import PyTree, Weights

AXIS = "tasks"
"""The name of the devices' axis."""
Hyperparameters = dict[str, jax.Array]


class Outcome(NamedTuple):
    """What a training task gives besides its loss."""

    metric: jax.Array
    stats: PyTree = None
    """A new observation of `weights["stats"]`."""


class Batch(NamedTuple):
    """One device's tasks of one step, with leading axes `(slices, tasks in a slice)`."""

    tasks: PyTree
    shares: jax.Array
    """Each task's weight in the mean over all devices. Padding has none."""

    def map(self, function: Callable[[PyTree], PyTree]) -> PyTree:
        """`function` of each task."""
        return jax.lax.map(self._across(function), self.tasks)

    def mean(self, function: Callable[[PyTree], PyTree]) -> PyTree:
        """The mean of `function` over the tasks of all devices, holding one slice in memory at a time."""
        return self._summed(functools.partial(self._share, function))

    def mean_gradient(self, loss: Callable[[PyTree, PyTree], PyTree], params: PyTree) -> PyTree:
        """The mean of `value_and_grad(loss, has_aux=True)(params, task)`, with no gradient stored for each task."""
        gradient = jax.value_and_grad(
            lambda p, part: self._share(functools.partial(loss, p), part), has_aux=True
        )
        return self._summed(functools.partial(gradient, params))

    def _share(self, function: Callable[[PyTree], PyTree], part: "Batch") -> PyTree:
        """One slice's share of the mean."""
        weigh = functools.partial(jnp.tensordot, part.shares, axes=1, precision="highest")
        return jax.tree.map(weigh, self._across(function)(part.tasks))

    def _summed(self, of_slice: Callable[["Batch"], PyTree]) -> PyTree:
        of_slice = jax.jit(of_slice)  # Traced once, for its shapes and for the loop.
        zeros = optax.tree.zeros_like(jax.eval_shape(of_slice, jax.tree.map(lambda x: x[0], self)))
        total, _ = jax.lax.scan(
            lambda total, part: (optax.tree.add(total, of_slice(part)), None), zeros, self
        )
        return jax.lax.psum(total, AXIS)

    def _across(self, function: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
        if self.shares.shape[1] > 1:
            return jax.vmap(function)
        return lambda one: jax.tree.map(lambda y: y[None], function(jax.tree.map(lambda x: x[0], one)))


class Situation(NamedTuple):
    """What an outer step is given beside the arrays that it changes."""

    batch: Batch
    whole: Callable[[Weights], Weights]
    """From the meta-learned arrays to all the weights."""
    hyperparameters: Hyperparameters
    progress: jax.Array
    """The share of training that is done."""


class Outer(NamedTuple):
    """An outer optimizer."""

    hyperparameters: dict[str, float]
    """Numbers that the step reads from its state, so that one program serves any values of them."""
    init: Callable[[Weights], PyTree]
    update: Callable[[Weights, PyTree, Situation], tuple[Weights, PyTree, jax.Array, Outcome]]
    """From the meta-learned arrays and its state to the new ones, the loss and the mean outcome."""
