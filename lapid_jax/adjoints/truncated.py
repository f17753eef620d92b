"""Reverse mode through the last steps only."""

from typing import Annotated

import jax
import jax.numpy as jnp

from lapid_jax.adjoints.base import Adjoint, Carry, Loop, Runner
from lapid_jax.adjoints.unrolled import plainly, unrolled
from lapid_jax.settings import Setting
from lapid_jax.tracing import constant
from lapid_jax.weights import PyTree


def truncated(
    steps: Annotated[int, Setting("The last inner steps, which are differentiated", low=0)] = 1,
    within: Adjoint | None = None,
) -> Adjoint:
    """Biased, and costs the memory and the backward pass of those last `steps` alone, which `within` differentiates.

    The earlier steps count as a constant move, so the starting parameters still get a gradient, as in first-order MAML.
    What acts only in those steps, such as a rule's first gains, gets none. The loop cannot stop early.
    """
    if steps < 0:
        raise ValueError(f"steps must not be negative, got {steps}")
    inner = within or unrolled()

    def run(loop: Loop, runner: Runner) -> tuple[Carry, PyTree]:
        if loop.length is None or loop.start.steps_left is not None:
            raise ValueError("truncated needs a fixed number of steps, to know which are the last")
        cut = max(loop.length - steps, 0)
        if not cut:
            return inner.run(loop, runner)
        middle, earlier = constant(lambda: plainly(loop.between(0, cut, loop.start)))
        moved = jax.tree.map(
            lambda now, then: now + (then - jax.lax.stop_gradient(then)), middle.params, loop.start.params
        )
        end, later = inner.run(loop.between(cut, None, middle._replace(params=moved)), runner)
        return end, jax.tree.map(lambda *parts: jnp.concatenate(parts), earlier, later)

    return inner._replace(run=run)
