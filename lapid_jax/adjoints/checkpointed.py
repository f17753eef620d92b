"""Reverse mode that keeps a logarithmic number of steps, and recomputes the rest."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from lapid_jax.adjoints.base import Adjoint, Carry, Loop, Step, step_if
from lapid_jax.adjoints.unrolled import plainly, unrolled
from lapid_jax.weights import PyTree

_KEPT = "inner_gradients"


def kept(grads: PyTree) -> PyTree:
    """Marks a step's gradients: they are no larger than its state, and are a third of the work to recompute."""
    return jax.tree.map(
        lambda g: g if jnp.iscomplexobj(g) else checkpoint_name(g, _KEPT), grads
    )  # JAX keeps only reals.


def _levels(length: int, branching: int) -> tuple[int, ...]:
    """The fewest nested loops, none longer than `branching`, that cover that many steps with the least to spare."""
    depth = next(depth for depth in itertools.count(1) if branching**depth >= length)
    shapes = itertools.combinations_with_replacement(range(2, branching + 1), depth)
    return min(
        (sizes for sizes in shapes if math.prod(sizes) >= length), key=lambda s: (math.prod(s), sum(s))
    )


def _nested(step: Step, sizes: tuple[int, ...]) -> Step:
    """Steps through rows whose leading axes have those sizes, keeping only the carries of the outermost."""
    if len(sizes) > 1:
        step = jax.checkpoint(_nested(step, sizes[1:]), prevent_cse=False)
    return lambda carry, rows: jax.lax.scan(step, carry, rows, length=sizes[0])


def checkpointed(within: Adjoint | None = None, branching: int = 10) -> Adjoint:
    """Exact, in memory that grows with the logarithm of the steps. It is what `remat=True` asks for.

    It keeps one step's activations, and `branching` states for each factor of `branching` in the steps.
    Each such factor costs one more forward pass.

    Args:
        within: Another adjoint to add this to, such as `mixed()`.
        branching: The length of the nested loops.
    """
    if branching < 2:
        raise ValueError(f"branching must be at least 2, got {branching}")

    def run(loop: Loop) -> tuple[Carry, PyTree]:
        if loop.length is None:
            raise ValueError("checkpointing a traced number of steps needs max_steps")
        length, policy = loop.length, jax.checkpoint_policies.save_only_these_names(_KEPT)
        if length <= branching:
            return plainly(loop._replace(step=jax.checkpoint(loop.step, prevent_cse=False, policy=policy)))
        sizes = _levels(length, branching)
        numbers = np.arange(math.prod(sizes))

        def step(carry: Carry, numbered: tuple[jax.Array, PyTree]) -> tuple[Carry, PyTree]:
            number, row = numbered
            return (
                loop.step(carry, row)
                if len(numbers) == length
                else step_if(number < length, loop.step, carry, row)
            )

        def shaped(rows: jax.Array) -> jax.Array:
            padded = rows if len(numbers) == length else rows[np.minimum(numbers, length - 1)]
            return padded.reshape(*sizes, *rows.shape[1:])

        rows = jnp.asarray(numbers).reshape(sizes), jax.tree.map(shaped, loop.inputs)
        end, probed = _nested(jax.checkpoint(step, prevent_cse=False, policy=policy), sizes)(loop.start, rows)
        return end, jax.tree.map(lambda x: x.reshape(len(numbers), *x.shape[len(sizes) :])[:length], probed)

    return (within or unrolled())._replace(runner=run)
