"""Reverse mode through every step."""

import jax

from lapid_jax.adjoints.base import Adjoint, Carry, Evaluated, Loop, Objective
from lapid_jax.weights import PyTree


def _gradient(objective: Objective, params: PyTree) -> Evaluated:
    return jax.value_and_grad(objective, has_aux=True)(params)


def plainly(loop: Loop) -> tuple[Carry, PyTree]:
    """The `Runner` that recomputes nothing."""
    if loop.length is None:
        return jax.lax.while_loop(
            lambda carry: carry.steps_left > 0, lambda carry: loop.step(carry, None)[0], loop.start
        ), None
    return jax.lax.scan(loop.step, loop.start, loop.inputs, length=loop.length)


def unrolled() -> Adjoint:
    """The default: exact, in both modes and to any order.

    It keeps every step's activations and those of its backward pass, so memory grows with both the steps and the model.
    """
    return Adjoint(_gradient, lambda loop, runner: runner(loop), plainly)
