"""The differentiable inner loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.ad_checkpoint import checkpoint_name


class InnerStep(NamedTuple):
    """What a probe sees of one step."""

    params: Any
    """The parameters before the update, at which `loss`, `aux` and `grads` were taken."""
    loss: jax.Array
    aux: Any
    grads: Any
    state: optax.OptState
    """The optimizer's state after the update."""
    updated: Any
    """The parameters after the update."""


def adapt(
    loss_fn: Callable[..., Any],
    params: Any,
    tx: optax.GradientTransformation,
    steps: int = 5,
    *,
    inputs: Any = None,
    has_aux: bool = False,
    probe: Callable[[InnerStep], Any] | None = None,
    first_order: bool = False,
    remat: bool = False,
) -> Any:
    """Takes `steps` optimizer steps from a fresh state, in one differentiable `lax.scan`.

    `tx.update` gets optax's usual extra arguments `value`, `grad` and `value_fn`, and also `aux`.

    Args:
        loss_fn: `loss_fn(params)`, or `loss_fn(params, step_input)` if `inputs` is given.
        params: Any pytree of floating-point arrays. Close over whatever should not adapt.
        tx: Any optax transformation, such as `rule.optimizer(learned)`.
        steps: How many updates to make. Zero is allowed.
        inputs: A pytree whose leaves have one row a step, such as keys or mini-batches.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        probe: A function of each `InnerStep`, whose values are stacked and returned.
        first_order: Treat the inner gradients as constants when differentiating.
        remat: Recompute each step in the backward pass, so that memory barely grows with `steps`.

    Returns:
        The adapted parameters, or `(adapted, probed)` if there is a probe.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, lapid_jax
        >>> def after(rate):
        ...     return lapid_jax.adapt(jnp.square, jnp.array(1.0), optax.sgd(rate), steps=2)
        >>> print(after(0.25), jax.grad(after)(0.25))
        0.25 -2.0
    """
    if steps < 0:
        raise ValueError(f"steps must not be negative, got {steps}")
    optimizer = optax.with_extra_args_support(tx)

    def step(carry: tuple[Any, optax.OptState], step_input: Any) -> tuple[Any, Any]:
        current, state = carry

        def loss_and_aux(candidate: Any) -> tuple[jax.Array, Any]:
            result = loss_fn(candidate) if inputs is None else loss_fn(candidate, step_input)
            return result if has_aux else (result, None)

        def value_fn(candidate: Any, aux: Any = None) -> jax.Array:
            # optax's line searches pass on every extra argument, and refuse one that is not taken.
            return loss_and_aux(candidate)[0]

        (loss, aux), grads = jax.value_and_grad(loss_and_aux, has_aux=True)(current)
        grads = checkpoint_name(grads, "inner_gradients")
        if first_order:
            grads = jax.lax.stop_gradient(grads)
        updates, state = optimizer.update(
            grads, state, current, value=loss, grad=grads, value_fn=value_fn, aux=aux
        )
        updated = optax.apply_updates(current, updates)
        probed = None if probe is None else probe(InnerStep(current, loss, aux, grads, state, updated))
        return (updated, state), probed

    # The gradients are no larger than the state that is kept anyway, and are a third of the work to recompute.
    policy = jax.checkpoint_policies.save_only_these_names("inner_gradients")
    body = jax.checkpoint(step, prevent_cse=False, policy=policy) if remat else step
    (adapted, _), probed = jax.lax.scan(body, (params, optimizer.init(params)), inputs, length=steps)
    return adapted if probe is None else (adapted, probed)
