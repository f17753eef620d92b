"""LA-PID: a PID controller whose gains are generated for each layer, step and task."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lapid_jax.controller import scale_by_pid
from lapid_jax.errors import UserError, choose
from lapid_jax.rules import base
from lapid_jax.rules.packing import Packing

# Keeps logs and roots, and their derivatives, finite at a constant layer or a zero gradient.
_FLOOR = 1e-10


def _log_size(mean_square: jax.Array) -> jax.Array:
    # The factor brings the whole range, from the floor up, within a few units of zero.
    return 0.1 * jnp.log(mean_square + _FLOOR)


def _cosine(layers: Packing, a: jax.Array, b: jax.Array) -> jax.Array:
    size_a, size_b = (jax.lax.rsqrt(layers.mean(x * x) + _FLOOR) for x in (a, b))
    return layers.mean(a * b) * size_a * size_b


INPUTS: dict[str, Callable[[Packing, jax.Array, jax.Array, jax.Array], jax.Array]] = {
    "weight_mean": lambda layers, weight, grad, previous: layers.mean(weight),
    "weight_variance": lambda layers, weight, grad, previous: layers.variance(weight),
    "weight_log_variance": lambda layers, weight, grad, previous: _log_size(layers.variance(weight)),
    "gradient_mean": lambda layers, weight, grad, previous: layers.mean(grad),
    "gradient_log_size": lambda layers, weight, grad, previous: _log_size(layers.mean(grad * grad)),
    "gradient_cosine": lambda layers, weight, grad, previous: _cosine(layers, grad, previous),
}
"""The statistics of a layer that the generator can read."""

DEFAULT_INPUTS = (
    "weight_mean",
    "weight_log_variance",
    "gradient_mean",
    "gradient_log_size",
    "gradient_cosine",
)


class LaPidState(NamedTuple):
    """State of LA-PID's transformation."""

    pid: Any
    """The controller's state, with all layers packed into one matrix."""
    gains: jax.Array
    """The last step's `K_P, K_I, K_D`, of shape `(3, layers)`, for probes."""


def lapid(
    steps: int = 5,
    learning_rate: float = 0.01,
    decay: float = 0.9,
    inputs: Sequence[str] = DEFAULT_INPUTS,
    terms: str = "pid",
    generated: str = "pid",
    accumulate: bool = True,
) -> base.Rule:
    """LA-PID (Yu et al., 2024): `gain = base[step, layer] × 2·sigmoid(network(statistics))[layer]`.

    Untrained, it is `lapid_jax.pid(learning_rate)`. Its `update` needs `params`.

    Args:
        steps: Rows of the base table. Later steps reuse the last.
        learning_rate: Where every base gain starts.
        decay: The controller's `α`.
        inputs: Names from `INPUTS`.
        terms: The controller's terms, as letters. The others have gain zero.
        generated: The terms that the network scales. The paper's `K_P = 1` is `"id"`.
        accumulate: False for LA-PID++.
    """
    statistics = [choose("generator input", name, INPUTS) for name in inputs]
    used = [index for index, letter in enumerate("pid") if letter in terms]
    scaled = [position for position, index in enumerate(used) if "pid"[index] in generated]
    if not set(terms + generated) <= set("pid") or not scaled or not statistics:
        raise UserError("lapid needs an input, and `terms` and `generated` must share a letter of 'pid'")

    def init(key: jax.Array, params: Any) -> Any:
        layers = len(jax.tree.leaves(params))
        width = len(statistics) * layers
        return {
            "log_base": jnp.log(base.step_table(steps, params, [learning_rate] * len(used))),
            "generator": base.init_network(key, width, width, len(scaled) * layers),
        }

    def optimizer(learned: Any) -> optax.GradientTransformation:
        def init_state(params: Any) -> LaPidState:
            no_gains = jnp.zeros((3, len(jax.tree.leaves(params))), learned["log_base"].dtype)
            return LaPidState(
                scale_by_pid(accumulate=accumulate).init(Packing(params).pack(params)), no_gains
            )

        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, LaPidState]:
            if params is None:
                raise ValueError("LA-PID reads the weights: call update(grads, state, params)")
            layers = Packing(grads)
            weight, grad = layers.pack(params), layers.pack(grads)
            seen = jnp.concatenate(
                [measure(layers, weight, grad, state.pid.previous) for measure in statistics]
            )
            factors = 2 * jax.nn.sigmoid(base.apply_network(learned["generator"], seen))
            rows = list(jnp.exp(base.row(learned["log_base"], state.pid.count)))
            for position, factor in zip(scaled, factors.reshape(len(scaled), -1), strict=True):
                rows[position] *= factor
            gains = jnp.stack([rows[used.index(i)] if i in used else 0 * rows[0] for i in range(3)])
            kp, ki, kd = layers.spread(-gains)
            updates, pid = scale_by_pid(kp, ki, kd, decay, accumulate=accumulate).update(grad, state.pid)
            return layers.unpack(updates), LaPidState(pid, gains.astype(state.gains.dtype))

        return optax.GradientTransformation(init_state, update)

    return base.Rule(init, optimizer)
