"""LA-PID: a PID controller whose gains are generated for each layer, step and task."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lapid_jax.controller import scale_by_pid
from lapid_jax.errors import UserError, choose
from lapid_jax.rules import base
from lapid_jax.rules.layers import layers_of, on_named
from lapid_jax.rules.packing import Packing
from lapid_jax.settings import Setting
from lapid_jax.weights import PyTree

# Keeps logs and roots, and their derivatives, finite at a constant layer or a zero gradient.
_FLOOR = 1e-10
_SHARED_WIDTH, _SHARED_EXTRAS = 32, 3
# With no table to tell layers apart, a shared generator needs more than a factor of two: this is its logarithm's bound.
_SHARED_RANGE = 3.0


def _log_size(mean_square: jax.Array) -> jax.Array:
    # The factor brings the whole range, from the floor up, within a few units of zero.
    return 0.1 * jnp.log(mean_square + _FLOOR)


def _cosine(layers: Packing, a: jax.Array, b: jax.Array) -> jax.Array:
    size_a, size_b = (jax.lax.rsqrt(layers.mean(x * x) + _FLOOR) for x in (a, b))
    return layers.mean(a * b) * size_a * size_b


class _Step(NamedTuple):
    """What the generator's inputs are computed from. The three arrays are packed."""

    weight: jax.Array
    grad: jax.Array
    previous: jax.Array
    loss: PyTree


INPUTS: dict[str, Callable[[Packing, _Step], jax.Array]] = {
    "weight_mean": lambda layers, step: layers.mean(step.weight),
    "weight_variance": lambda layers, step: layers.variance(step.weight),
    "weight_log_variance": lambda layers, step: _log_size(layers.variance(step.weight)),
    "gradient_mean": lambda layers, step: layers.mean(step.grad),
    "gradient_log_size": lambda layers, step: _log_size(layers.mean(step.grad * step.grad)),
    "gradient_cosine": lambda layers, step: _cosine(layers, step.grad, step.previous),
    # Like a logarithm, for a loss of either sign.
    "loss": lambda layers, step: jnp.arcsinh(step.loss),
}
"""What the generator can read: a statistic of each layer, or the inner loss, which all layers share."""

DEFAULT_INPUTS = (
    "weight_mean",
    "weight_log_variance",
    "gradient_mean",
    "gradient_log_size",
    "gradient_cosine",
)


class LaPidState(NamedTuple):
    """State of LA-PID's transformation."""

    pid: PyTree
    """The controller's state, with all layers packed into one matrix."""
    gains: jax.Array
    """The last step's `K_P, K_I, K_D`, of shape `(3, layers)`, for probes."""


def _shared_factors(generator: PyTree, seen: jax.Array, grads: PyTree, step: jax.Array) -> jax.Array:
    """Each layer's factors, from its own statistics, their mean over all layers, its shape and the step."""
    own = jnp.arcsinh(seen.T)  # Another model's statistics may be of any size.
    shapes = np.array([(0.1 * np.log(max(jnp.size(x), 1)), jnp.ndim(x) > 1) for x in jax.tree.leaves(grads)])
    # The step enters in a form that settles, so that steps past the trained ones meet nothing new.
    common = jnp.append(own.mean(0), 1 / (1 + step))
    features = jnp.hstack([own, shapes.astype(own.dtype), jnp.broadcast_to(common, (len(own), len(common)))])
    return jnp.exp(_SHARED_RANGE * jnp.tanh(base.apply_network(generator, features) / _SHARED_RANGE)).T


@base.savable
def lapid(
    steps: int = 5,
    learning_rate: float = 0.01,
    decay: base.Decay = 0.9,
    inputs: Annotated[Sequence[str], Setting("What the generator reads", choices=INPUTS)] = DEFAULT_INPUTS,
    terms: Annotated[str, Setting("The controller's terms, as letters; the others have gain zero")] = "pid",
    generated: Annotated[
        str, Setting("The terms that the generator scales; the paper's K_P = 1 is id")
    ] = "pid",
    accumulate: base.Accumulate = True,
    shared: Annotated[
        bool, Setting("One generator for all layers, which fits any model and any steps")
    ] = False,
) -> base.Rule:
    """LA-PID: `gain = base[step, layer] × 2·sigmoid(network(statistics))[layer]`.

    Untrained, it is `lapid_jax.pid(learning_rate)`. The base table has `steps` rows, and later steps reuse
    the last. Its `update` needs `params`, and for the input `"loss"` the extra argument `value`, which
    `adapt` gives. Its state holds the last step's `gains`.

    With `shared`, `base` is one number a term, and one network reads each layer's own statistics and a summary of
    the rest. That rule fits any model. Otherwise it takes only the layers that `init` saw, by name.

    References:
        Yu et al., Enabling Few-Shot Learning with PID Control: A Layer Adaptive Optimizer, ICML 2024.
    """
    statistics = [choose("generator input", name, INPUTS) for name in inputs]
    used = [index for index, letter in enumerate("pid") if letter in terms]
    scaled = [position for position, index in enumerate(used) if "pid"[index] in generated]
    if not set(terms + generated) <= set("pid") or not scaled or not statistics:
        raise UserError("lapid needs an input, and `terms` and `generated` must share a letter of 'pid'")

    def init(key: jax.Array, params: PyTree) -> PyTree:
        rates = [learning_rate] * len(used)
        if shared:
            generator = base.init_network(
                key, 2 * len(statistics) + _SHARED_EXTRAS, _SHARED_WIDTH, len(scaled)
            )
            return {"log_base": jnp.log(base.step_table(1, 0.0, rates)), "generator": generator}
        layers = len(jax.tree.leaves(params))
        width = len(statistics) * layers
        return {
            "layers": layers_of(params),
            "log_base": jnp.log(base.step_table(steps, params, rates)),
            "generator": base.init_network(key, width, width, len(scaled) * layers),
        }

    def optimizer(learned: PyTree) -> optax.GradientTransformation:
        def init_state(params: PyTree) -> LaPidState:
            no_gains = jnp.zeros((3, len(jax.tree.leaves(params))), learned["log_base"].dtype)
            return LaPidState(
                scale_by_pid(accumulate=accumulate).init(Packing(params).pack(params)), no_gains
            )

        def update(
            grads: PyTree,
            state: PyTree,
            params: PyTree = None,
            *,
            value: jax.Array | None = None,
            **unused: object,
        ) -> tuple[PyTree, LaPidState]:
            if params is None:
                raise ValueError("LA-PID reads the weights: call update(grads, state, params)")
            if value is None and "loss" in inputs:
                raise ValueError("this LA-PID reads the loss: call update(grads, state, params, value=loss)")
            layers = Packing(grads)
            step = _Step(layers.pack(params), layers.pack(grads), state.pid.previous, value)
            seen = jnp.stack(
                [jnp.broadcast_to(measure(layers, step), layers.count) for measure in statistics]
            )
            if shared:
                factors = _shared_factors(learned["generator"], seen, grads, state.pid.count)
            else:
                factors = 2 * jax.nn.sigmoid(base.apply_network(learned["generator"], seen.ravel()))
            rates = jnp.exp(base.row(learned["log_base"], state.pid.count))
            rows = list(jnp.broadcast_to(rates, (len(used), layers.count)))
            for position, factor in zip(scaled, factors.reshape(len(scaled), -1), strict=True):
                rows[position] *= factor
            gains = jnp.stack([rows[used.index(i)] if i in used else 0 * rows[0] for i in range(3)])
            kp, ki, kd = layers.spread(-gains)
            updates, pid = scale_by_pid(kp, ki, kd, decay, accumulate=accumulate).update(step.grad, state.pid)
            return layers.unpack(updates), LaPidState(pid, gains.astype(state.gains.dtype))

        tx = optax.GradientTransformationExtraArgs(init_state, update)
        return tx if shared else on_named(learned["layers"], tx)

    return base.Rule(init, optimizer)
