"""Functions run again from their trace, to reach what they close over or to change a derivative."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, primitives
from jax.interpreters import ad, batching, mlir

from lapid_jax.weights import PyTree


def hoisted(
    function: Callable[..., PyTree],
    *arguments: PyTree,
    change: Callable[[Jaxpr], Jaxpr] = lambda jaxpr: jaxpr,
) -> tuple[Callable[..., PyTree], list[jax.Array]]:
    """`function` as `pure(closed_over, *arguments)`, and every array that it closes over.

    `jax.closure_convert` would leave out the integers, which a custom derivative inside a loop needs too.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr, structure = change(traced.jaxpr), jax.tree.structure(shapes)

    def pure(closed_over: list[jax.Array], *arguments: PyTree) -> PyTree:
        return jax.tree.unflatten(
            structure, jax.core.eval_jaxpr(jaxpr, closed_over, *jax.tree.leaves(arguments))
        )

    return pure, list(traced.consts)


def constant(function: Callable[[], PyTree]) -> PyTree:
    """Its value with no derivative. Unlike `stop_gradient` of that value, this keeps nothing for one either."""
    pure, closed_over = hoisted(function)
    return pure(jax.lax.stop_gradient(closed_over))


def _has_custom_vjp(program: object) -> bool:
    return isinstance(program, Jaxpr | ClosedJaxpr) and any(
        step.primitive is primitives.custom_vjp_call_p
        or any(map(_has_custom_vjp, jax.tree.leaves(step.params)))
        for step in program.eqns
    )


def has_own_backward_pass(function: Callable[..., PyTree], *arguments: PyTree) -> bool:
    """Whether it uses `jax.custom_vjp`. A reversed or clipped gradient has no symmetric Hessian."""
    return _has_custom_vjp(jax.make_jaxpr(function)(*arguments))


def _root_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = _root_p.bind(*primals)
    return root, tangents[0] * jnp.where(root == 0, 0, 0.5 / jnp.where(root == 0, 1, root))


_root_p = Primitive("lapid_root")
_root_p.def_impl(jax.lax.sqrt)
_root_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_root_p, mlir.lower_fun(jax.lax.sqrt, multiple_results=False))
ad.primitive_jvps[_root_p] = _root_jvp
batching.primitive_batchers[_root_p] = lambda values, axes: (_root_p.bind(*values), axes[0])


def _with_flat_roots(program: PyTree) -> PyTree:
    """A trace, or a parameter of one of its operations, with every square root replaced."""
    if isinstance(program, Jaxpr):
        return program.replace(
            eqns=[
                step.replace(primitive=_root_p, params={})
                if step.primitive is primitives.sqrt_p
                else step.replace(
                    params={name: _with_flat_roots(value) for name, value in step.params.items()}
                )
                for step in program.eqns
            ]
        )
    if isinstance(program, ClosedJaxpr):
        return program.replace(jaxpr=_with_flat_roots(program.jaxpr))
    return tuple(map(_with_flat_roots, program)) if type(program) is tuple else program


def with_finite_roots(function: Callable[[], PyTree]) -> PyTree:
    """Its value, with the derivative of a square root taken as zero at zero.

    Adam divides by the root of a mean square, so one gradient of exactly zero would give `0 × ∞`. The update
    itself is differentiable there, and this gives its derivative.
    """
    pure, closed_over = hoisted(function, change=_with_flat_roots)
    return pure(closed_over)
