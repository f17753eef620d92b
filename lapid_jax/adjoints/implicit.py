"""The derivative of the minimum that the steps approach."""

import functools
from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
import optax
from jax.scipy.sparse import linalg

from lapid_jax.adjoints.base import Adjoint, Carry, Loop, Runner
from lapid_jax.adjoints.unrolled import plainly, unrolled
from lapid_jax.settings import Setting, Traits, says
from lapid_jax.tracing import constant, has_own_backward_pass
from lapid_jax.weights import PyTree


def _counted(loop: Loop) -> tuple[Carry, PyTree, jax.Array]:
    """The last carry, the probe's values, and the steps taken; of a loop with no length, those asked for."""
    if loop.length is None:
        return *plainly(loop), loop.start.steps_left

    def step(carry: Carry, row: PyTree) -> tuple[Carry, PyTree]:
        following, probed = loop.step(carry, row)
        return following, (probed, carry.steps_left is None or carry.steps_left > 0)

    end, (probed, active) = plainly(loop._replace(step=step))
    return end, probed, active.sum()


@says(Traits(ignores=("rule.first_order", "train.multi_step_loss"), learns_rule=False))
def implicit(
    iterations: Annotated[int, Setting("The most conjugate-gradient steps; 0 for no limit", low=0)] = 0,
    tolerance: Annotated[float, Setting("The relative residual at which they stop", low=0)] = 1e-5,
    damping: Annotated[float, Setting("Added to the Hessian's diagonal", low=0)] = 0.0,
) -> Adjoint:
    """Differentiates the condition that the gradient is zero, in time and memory that do not depend on the steps.

    It is right if the steps reach a minimum with a positive-definite Hessian; `damping` trades bias for that.
    Only what the loss closes over gets a gradient. The optimizer gets none, and so need not be differentiable.
    Nor do the starting parameters, unless the loss pulls towards them, as in iMAML.
    With `inputs`, the loss is that of the last row that was used. The model's state and a probe's values are constants.
    """

    def solve(symmetric: bool, hessian: Callable[[PyTree], PyTree], target: PyTree) -> PyTree:
        def widened(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)

        def product(vector: PyTree) -> PyTree:
            return optax.tree.add_scale(
                widened(hessian(optax.tree.cast_like(vector, target))), damping, vector
            )

        def iterate(product: Callable[[PyTree], PyTree], target: PyTree) -> PyTree:
            if symmetric:
                return linalg.cg(product, target, tol=tolerance, maxiter=iterations or None)[0]
            limits = {"restart": iterations, "maxiter": 1} if iterations else {}
            return linalg.gmres(product, target, tol=tolerance, **limits)[0]

        # JAX cannot transpose `cg` itself, whose first guess is made from the target; nor a solve in which
        # only some of the target's leaves depend on what is differentiated, so a zero ties them all together.
        zero = 0 * optax.tree.sum(widened(target)).real
        tied = jax.tree.map(lambda x: x + zero.astype(x.dtype), widened(target))
        solution = jax.lax.custom_linear_solve(product, tied, iterate, iterate)
        return optax.tree.cast_like(solution, target)

    def run(loop: Loop, runner: Runner) -> tuple[Carry, PyTree]:
        end, probed, taken = constant(lambda: _counted(loop))
        if loop.length == 0:
            return loop.start, probed
        last_row = jax.tree.map(lambda rows: jnp.asarray(rows)[taken - 1], loop.inputs)
        objective = loop.objective(end.model_state, last_row)

        def ascent(params: PyTree) -> PyTree:
            return jax.tree.map(jnp.conj, jax.grad(objective, has_aux=True)(params)[0])

        solver = functools.partial(solve, not has_own_backward_pass(objective, end.params))
        minimum = jax.lax.custom_root(ascent, end.params, lambda _, found: found, solver)
        return end._replace(params=optax.tree.where(taken > 0, minimum, loop.start.params)), probed

    return unrolled()._replace(run=run, follows_steps=False)
