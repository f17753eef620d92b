"""The PID controller as an optax gradient transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

Gain = Any
"""A number, a schedule of the step count, or a tree of those with a value for each layer."""


class PidState(NamedTuple):
    """State of `scale_by_pid`. With `accumulate=False`, `momentum` and `derivative` are None."""

    count: jax.Array  # type: ignore[assignment]
    momentum: optax.Updates
    derivative: optax.Updates
    previous: optax.Updates


def _by_layer(gain: Gain, layers: optax.Updates, count: jax.Array) -> Any:
    """A gain's current value for each layer. Matched by path, since `optax.masked` hides some layers."""
    values = {
        path: value(count) if callable(value) else value for path, value in jax.tree.leaves_with_path(gain)
    }

    def find(path: tuple[Any, ...], layer: Any) -> Any:
        for length in range(len(path) + 1):
            if path[:length] in values:
                return values[path[:length]]
        raise ValueError(f"a gain has no value for the layer {jax.tree_util.keystr(path)}")

    return jax.tree.map_with_path(find, layers)


def _inexact(tree: optax.Updates) -> optax.Updates:
    """As arrays that can hold a sum's fractions, which integers would drop."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, 0.0)), tree)


def scale_by_pid(
    kp: Gain = 1.0, ki: Gain = 1.0, kd: Gain = 1.0, decay: Gain = 0.9, *, accumulate: bool = True
) -> optax.GradientTransformation:
    """Replaces the gradient by a PID controller's response to it.

    With gradient `g` and decay `α`, and all state starting at zero::

        I_t = α·M_{t-1}
        φ_t = α·φ_{t-1} + (1 − α)·(g_t − g_{t-1})      φ_0 = 0
        M_t = I_t + g_t
        u_t = kp·g_t + ki·I_t + kd·φ_t

    Args:
        kp: Proportional gain. Like the next three, a number, a schedule, or a tree with one of
            those for each layer (or each subtree) of the parameters. It may be a tracer.
        ki: Integral gain.
        kd: Derivative gain. A positive value damps overshoot.
        decay: The `α` with which both sums forget.
        accumulate: If False, the sums reach one step back (LA-PID++), and the state is the
            previous gradient alone.

    Returns:
        An `optax.GradientTransformation` whose updates have the gradient's sign and dtype.
    """

    def init(params: optax.Params) -> PidState:
        def zeros() -> optax.Updates:
            return jax.tree.map(jnp.zeros_like, _inexact(params))

        momentum, derivative = (zeros(), zeros()) if accumulate else (None, None)
        return PidState(jnp.zeros([], jnp.int32), momentum, derivative, zeros())

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None
    ) -> tuple[optax.Updates, PidState]:
        del params
        updates = _inexact(updates)

        def like_gradient(function: Any, *trees: Any) -> Any:
            return optax.tree.cast_like(jax.tree.map(function, updates, *trees), updates)

        alpha = _by_layer(decay, updates, state.count)
        past = state.momentum if accumulate else state.previous
        past_derivative = state.derivative if accumulate else optax.tree.zeros_like(updates)
        derivative = like_gradient(
            lambda g, a, phi, previous: a * phi + (1 - a) * (state.count > 0) * (g - previous),
            alpha,
            past_derivative,
            state.previous,
        )
        # The integral is not `momentum − g`, in which a large gradient would round the past away.
        control = like_gradient(
            lambda g, p, i, d, a, m, phi: p * g + i * (a * m) + d * phi,
            *(_by_layer(gain, updates, state.count) for gain in (kp, ki, kd)),
            alpha,
            past,
            derivative,
        )
        momentum = like_gradient(lambda g, a, m: a * m + g, alpha, past)
        # Always `g`. Seeming to need the derivative lets XLA overwrite the last gradient without copying it.
        previous = like_gradient(lambda g, phi: jnp.where(state.count >= 0, g, phi), derivative)
        if not accumulate:
            momentum = derivative = None
        new_state = PidState(jnp.asarray(optax.safe_increment(state.count)), momentum, derivative, previous)
        return control, optax.tree.cast_like(new_state, state)

    return optax.GradientTransformation(init, update)


def pid(
    learning_rate: optax.ScalarOrSchedule,
    kp: Gain = 1.0,
    ki: Gain = 1.0,
    kd: Gain = 1.0,
    decay: Gain = 0.9,
    *,
    accumulate: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """The PID optimizer: `scale_by_pid`, then the learning rate.

    Gains `(1, 0, 0)` give `optax.sgd`, and `(1, 1, 0)` give it with `momentum=decay`.

    Args:
        learning_rate: A number or a schedule.
        kp: Proportional gain. See `scale_by_pid` for this and the rest.
        ki: Integral gain.
        kd: Derivative gain.
        decay: Decay of both sums.
        accumulate: False for LA-PID++.

    Returns:
        An `optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax.numpy as jnp, lapid_jax
        >>> tx = lapid_jax.pid(1.0, kp=0.1, ki=0.05, kd=0.3)
        >>> print(f"{lapid_jax.adapt(jnp.square, jnp.array(1.0), tx, steps=2):.3f}")
        0.562
    """
    return optax.chain(
        scale_by_pid(kp, ki, kd, decay, accumulate=accumulate), optax.scale_by_learning_rate(learning_rate)
    )
