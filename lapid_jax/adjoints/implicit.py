"""The derivative of the minimum that the steps approach."""

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from lapid_jax.adjoints.base import Adjoint, Carry, Loop, Runner
from lapid_jax.adjoints.unrolled import plainly, unrolled
from lapid_jax.settings import Setting, Traits, says
from lapid_jax.tracing import constant
from lapid_jax.weights import PyTree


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
    With `inputs`, the loss is the last row's.
    """

    def solve(hessian: Callable[[PyTree], PyTree], target: PyTree) -> PyTree:
        def product(vector: PyTree) -> PyTree:
            return optax.tree.add_scale(hessian(vector), damping, vector)

        def conjugate_gradients(product: Callable[[PyTree], PyTree], target: PyTree) -> PyTree:
            return jax.scipy.sparse.linalg.cg(product, target, tol=tolerance, maxiter=iterations or None)[0]

        # JAX cannot transpose `cg` itself, whose first guess is made from the target.
        return jax.lax.custom_linear_solve(product, target, conjugate_gradients, conjugate_gradients)

    def run(loop: Loop, runner: Runner) -> tuple[Carry, PyTree]:
        end, probed = constant(lambda: plainly(loop))
        if loop.length == 0:
            return loop.start, probed
        objective = loop.objective(end.model_state, jax.tree.map(lambda rows: rows[-1], loop.inputs))

        def ascent(params: PyTree) -> PyTree:
            return jax.tree.map(jnp.conj, jax.grad(objective, has_aux=True)(params)[0])

        return end._replace(
            params=jax.lax.custom_root(ascent, end.params, lambda _, found: found, solve)
        ), probed

    return unrolled()._replace(run=run, follows_steps=False)
