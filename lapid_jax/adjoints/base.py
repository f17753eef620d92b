"""What an adjoint is, and the loop that it is given."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from lapid_jax.weights import PyTree

Objective = Callable[[PyTree], tuple[jax.Array, PyTree]]
"""From parameters to a loss and anything else."""
Evaluated = tuple[tuple[jax.Array, PyTree], PyTree]
"""As `jax.value_and_grad` gives it with `has_aux`."""


class Carry(NamedTuple):
    """What one step hands to the next."""

    params: PyTree
    state: optax.OptState
    model_state: PyTree
    steps_left: PyTree
    """A count, or None unless the loop may stop early."""


Step = Callable[[Carry, PyTree], tuple[Carry, PyTree]]
"""From a carry and a row of inputs to the next carry and the probe's value."""


class Loop(NamedTuple):
    """The steps of one call of `adapt`."""

    step: Step
    start: Carry
    inputs: PyTree
    length: int | None
    """The most steps. None for a traced count with no bound."""
    objective: Callable[[PyTree, PyTree], Objective]
    """The loss, given a model state and a row of inputs."""

    def between(self, first: int, last: int | None, start: Carry) -> "Loop":
        """Some of its steps."""
        inputs = jax.tree.map(lambda rows: rows[first:last], self.inputs)
        return self._replace(start=start, inputs=inputs, length=len(range(self.length or 0)[first:last]))


Runner = Callable[[Loop], tuple[Carry, PyTree]]
"""Takes all of a loop's steps, and stacks the probe's values."""


class Adjoint(NamedTuple):
    """A way to differentiate through a loop."""

    gradient: Callable[[Objective, PyTree], Evaluated]
    """Takes a step's gradient."""
    run: Callable[[Loop, Runner], tuple[Carry, PyTree]]
    """Takes the steps, with the given runner for those that it differentiates."""
    runner: Runner
    """Plain, or checkpointed."""
    follows_steps: bool = True
    """Whether the derivative is that of the steps, and so reaches their start and their optimizer."""


def step_if(active: jax.Array, step: Step, carry: Carry, row: PyTree) -> tuple[Carry, PyTree]:
    """That step, or else the same carry with zeros for the probe."""
    step = jax.jit(step)  # Traced once, for its shapes and for the branch.
    stepped, probed = jax.eval_shape(step, carry, row)
    idle = (
        jax.tree.map(lambda value, like: jnp.asarray(value, like.dtype), carry, stepped),
        optax.tree.zeros_like(probed),
    )
    return jax.lax.cond(active, lambda: step(carry, row), lambda: idle)
