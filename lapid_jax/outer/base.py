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
    numbers: jax.Array
    """Each task's place in the step. Padding repeats the last."""

    def map(self, function: Callable[[PyTree], PyTree]) -> PyTree:
        """`function` of each task."""
        return jax.lax.map(self._across(function), self.tasks)

    def mean(self, function: Callable[[PyTree], PyTree]) -> PyTree:
        """The mean of `function` over the tasks of all devices, holding one slice in memory at a time."""
        return self._summed(lambda part: (part.weighed(self._across(function)(part.tasks)), None))[0]

    def mean_gradient(
        self, loss: Callable[[PyTree, PyTree], PyTree], params: PyTree
    ) -> tuple[PyTree, PyTree, PyTree]:
        """`loss(params, task)` gives a number, something to average and something to keep for each task.

        This gives the number's mean gradient, that mean, and what was kept. No gradient is stored for each task.
        """

        def share(params: PyTree, part: "Batch") -> tuple[jax.Array, PyTree]:
            value, averaged, kept = self._across(functools.partial(loss, params))(part.tasks)
            return part.weighed(value), (part.weighed(averaged), kept)

        def of_slice(part: "Batch") -> tuple[PyTree, PyTree]:
            gradient, (averaged, kept) = jax.grad(share, has_aux=True)(params, part)
            return (gradient, averaged), kept

        (gradient, averaged), kept = self._summed(of_slice)
        return gradient, averaged, kept

    def gathered(self, values: jax.Array) -> jax.Array:
        """From a value for each of this device's tasks to a row for each of all devices', padding last."""
        return jax.lax.all_gather(values.reshape(self.shares.size, *values.shape[2:]), AXIS, tiled=True)

    def weighed(self, values: PyTree) -> PyTree:
        """Of one slice: its share of the mean."""
        return jax.tree.map(
            functools.partial(jnp.tensordot, self.shares, axes=1, precision="highest"), values
        )

    def _summed(self, of_slice: Callable[["Batch"], tuple[PyTree, PyTree]]) -> tuple[PyTree, PyTree]:
        """The sum of its first results over the slices of all devices, and its second ones."""
        of_slice = jax.jit(of_slice)  # Traced once, for its shapes and for the loop.
        zeros = optax.tree.zeros_like(jax.eval_shape(of_slice, jax.tree.map(lambda x: x[0], self))[0])

        def add(total: PyTree, part: "Batch") -> tuple[PyTree, PyTree]:
            share, kept = of_slice(part)
            return optax.tree.add(total, share), kept

        total, kept = jax.lax.scan(add, zeros, self)
        return jax.lax.psum(total, AXIS), kept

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
    step: jax.Array

    @property
    def progress(self) -> jax.Array:
        """The share of training that is done."""
        return self.step / self.hyperparameters["steps"]


class Update(NamedTuple):
    """What an outer step gives."""

    learned: Weights
    optimizer: PyTree
    loss: jax.Array
    outcome: Outcome
    estimator: PyTree = None


class Outer(NamedTuple):
    """An outer optimizer."""

    hyperparameters: dict[str, float]
    """Numbers that the step reads from its state, so that one program serves any values of them."""
    init: Callable[[Weights], PyTree]
    update: Callable[[Weights, PyTree, PyTree, Situation], Update]
    """`update(learned, optimizer_state, estimator_state, situation)`."""
    init_estimator: Callable[[Weights, Callable[[Weights], Weights], PyTree], PyTree] = lambda *arguments: (
        None
    )
    """`init_estimator(learned, whole, tasks_of_a_step)`."""
