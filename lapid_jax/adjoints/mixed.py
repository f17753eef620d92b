"""Reverse mode over the steps, with a forward derivative of each step's gradient."""

import jax
import jax.numpy as jnp
import optax
from jax.custom_derivatives import SymbolicZero

from lapid_jax.adjoints.base import Adjoint, Evaluated, Objective
from lapid_jax.adjoints.unrolled import unrolled
from lapid_jax.tracing import has_own_backward_pass, hoisted
from lapid_jax.weights import PyTree


def _gradient(objective: Objective, params: PyTree) -> Evaluated:
    pure, closed_over = hoisted(objective, params)
    if has_own_backward_pass(pure, closed_over, params):
        return jax.checkpoint(jax.value_and_grad(objective, has_aux=True), prevent_cse=False)(params)

    @jax.custom_vjp
    def evaluate(params: PyTree, closed_over: list[jax.Array]) -> Evaluated:
        return jax.value_and_grad(pure, argnums=1, has_aux=True)(closed_over, params)

    def forward(*primals: PyTree) -> tuple[Evaluated, PyTree]:
        params, closed_over = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        # As keys of a dict, which is part of the residuals' structure, they reach `backward` as Python values.
        varying = {
            index: None
            for index, x in enumerate(primals[1])
            if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.inexact)
        }
        return evaluate(params, closed_over), (params, closed_over, varying)

    def backward(saved: PyTree, cotangents: PyTree) -> tuple[PyTree, list[jax.Array | None]]:
        (params, closed_over, varying), (of_outputs, of_gradient) = saved, cotangents
        chosen = {index: closed_over[index] for index in varying}

        def outputs(params: PyTree, chosen: dict[int, jax.Array]) -> tuple[jax.Array, PyTree]:
            return pure([chosen.get(index, value) for index, value in enumerate(closed_over)], params)

        def slopes(params: PyTree) -> PyTree:
            return jax.grad(outputs, argnums=(0, 1), has_aux=True)(params, chosen)[0]

        # Second derivatives commute, so pulling a vector back through the gradient is pushing it forward.
        direction = jax.tree.map(lambda v, p: jnp.zeros_like(p) if _is_zero(v) else v, of_gradient, params)
        first, total = jax.jvp(slopes, (params,), (direction,))
        of_loss, of_aux = of_outputs[0], jax.tree.leaves(of_outputs[1])
        if not _is_zero(of_loss):
            total = jax.tree.map(lambda sum_, slope: sum_ + of_loss.astype(slope.dtype) * slope, total, first)
        if used := [index for index, v in enumerate(of_aux) if not _is_zero(v)]:
            _, pull = jax.vjp(
                lambda *x: [jax.tree.leaves(outputs(*x)[1])[index] for index in used], params, chosen
            )
            total = optax.tree.add(total, pull([of_aux[index] for index in used]))
        return total[0], [total[1].get(index) for index in range(len(closed_over))]

    evaluate.defvjp(forward, backward, symbolic_zeros=True)
    return evaluate(params, closed_over)


def _is_zero(cotangent: PyTree) -> bool:
    return isinstance(cotangent, SymbolicZero) or cotangent.dtype == jax.dtypes.float0


def mixed() -> Adjoint:
    """Exact, and keeps no activations between steps: only each step's parameters and optimizer state.

    It gains most on a model whose blocks are under `jax.checkpoint`, which then holds in the second derivative too.
    It recomputes each step's gradient, and the outer derivative cannot be taken in forward mode.
    A loss with a `jax.custom_vjp` is recomputed in reverse mode instead, since its Hessian may not be symmetric.

    References:
        Kemaev et al., ICML 2025.
    """
    return unrolled()._replace(gradient=_gradient)
