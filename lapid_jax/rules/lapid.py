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
_SHARED_WIDTH, _SHAPE_CUES = 32, 2
# The bound on the logarithm of a wide factor.
_WIDE_RANGE = 3.0
_SATURATED = 0.9


def _log_size(mean_square: jax.Array) -> jax.Array:
    # The factor brings the whole range, from the floor up, within a few units of zero.
    return 0.1 * jnp.log(mean_square + _FLOOR)


def _cosine(layers: Packing, a: jax.Array, b: jax.Array) -> jax.Array:
    size_a, size_b = (jax.lax.rsqrt(layers.mean(x * x) + _FLOOR) for x in (a, b))
    return layers.mean(a * b) * size_a * size_b


def _log_norm(layers: Packing, x: jax.Array) -> jax.Array:
    return jnp.log(layers.total(x * x) + _FLOOR) / 2


def _contrast(values: jax.Array) -> jax.Array:
    """Each layer's value against the others', so that what all tasks share cancels."""
    return values - values.mean()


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
    "gradient_contrast": lambda layers, step: 2 * _contrast(_log_norm(layers, step.grad)),
    "gradient_log_norm": lambda layers, step: _log_norm(layers, step.grad) / 2 + 1,
    "weight_cosine": lambda layers, step: _cosine(layers, step.grad, step.weight),
    "weight_norm": lambda layers, step: jnp.arcsinh(jnp.exp(_log_norm(layers, step.weight))),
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
    saturation: jax.Array
    """The share of that step's factors that were near a bound, where the generator has little effect."""


def _sigmoid(outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Factors, and where in their range they lie, from −1 to 1."""
    factors = 2 * jax.nn.sigmoid(outputs)
    return factors, factors - 1


def _wide(outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same for factors from a twentieth to twenty."""
    places = jnp.tanh(outputs / _WIDE_RANGE)
    return jnp.exp(_WIDE_RANGE * places), places


def _shapes(grads: PyTree) -> np.ndarray:
    """What tells layers apart where the caller gives no cues."""
    return np.array([(0.1 * np.log(max(jnp.size(x), 1)), jnp.ndim(x) > 1) for x in jax.tree.leaves(grads)]).T


def _shared_outputs(
    generator: PyTree, seen: jax.Array, cues: jax.Array | np.ndarray, step: jax.Array
) -> jax.Array:
    """Each layer's outputs, from its own statistics, their mean over all layers, its cues and the step."""
    own = jnp.arcsinh(seen.T)  # Another model's statistics may be of any size.
    # The step enters in a form that settles, so that steps past the trained ones meet nothing new.
    common = jnp.append(own.mean(0), 1 / (1 + step))
    features = jnp.hstack([own, cues.T.astype(own.dtype), jnp.broadcast_to(common, (len(own), len(common)))])
    return base.apply_network(generator, features).T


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
    wide: Annotated[bool, Setting("Factors from 1/20 to 20 in place of 0 to 2, which saturate less")] = False,
    leak: Annotated[
        float, Setting("If positive, where a generated weight decay starts", low=0, high=1)
    ] = 0.0,
    cues: Annotated[
        int,
        Setting("With shared: how many numbers describe a layer, in place of its shape", low=0, high=1000),
    ] = 0,
) -> base.Rule:
    """LA-PID: `gain = base[step, layer] × 2·sigmoid(network(statistics))[layer]`.

    Untrained, it is `lapid_jax.pid(learning_rate)`. The base table has `steps` rows, and later steps reuse
    the last. Its `update` needs `params`, and for the input `"loss"` the extra argument `value`, which
    `adapt` gives. Its state holds the last step's `gains`.

    With `wide`, the factor is `exp(3·tanh(output / 3))`, and the output is divided by the root of the network's
    width. With `leak`, a fourth gain of the same form shrinks the weights at each step.

    With `shared`, the factor is wide, `base` is one number a term, and one network reads each layer's own
    statistics and a summary of the rest. That rule fits any model. Otherwise it takes only the layers that `init`
    saw, by name. With `cues` too, `update` needs the extra argument `cues`, of shape `(cues, layers)`: whatever you
    know of each layer and the task, which the network reads in place of the layer's shape.

    References:
        Yu et al., Enabling Few-Shot Learning with PID Control: A Layer Adaptive Optimizer, ICML 2024.
    """
    statistics = [choose("generator input", name, INPUTS) for name in inputs]
    used = [index for index, letter in enumerate("pid") if letter in terms]
    scaled = [position for position, index in enumerate(used) if "pid"[index] in generated]
    if not set(terms + generated) <= set("pid") or not scaled or not statistics:
        raise UserError("lapid needs an input, and `terms` and `generated` must share a letter of 'pid'")
    if cues and not shared:
        raise UserError("only lapid's shared generator reads cues")
    rates, cue_count = [learning_rate] * len(used), cues
    if leak:
        scaled.append(len(rates))
        rates.append(leak)

    def init(key: jax.Array, params: PyTree) -> PyTree:
        if shared:
            generator = base.init_network(
                key, 2 * len(statistics) + (cue_count or _SHAPE_CUES) + 1, _SHARED_WIDTH, len(scaled)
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
                scale_by_pid(accumulate=accumulate).init(Packing(params).pack(params)),
                no_gains,
                no_gains[0, 0],
            )

        def update(
            grads: PyTree,
            state: PyTree,
            params: PyTree = None,
            *,
            value: jax.Array | None = None,
            cues: jax.Array | None = None,
            **unused: object,
        ) -> tuple[PyTree, LaPidState]:
            if params is None:
                raise ValueError("LA-PID reads the weights: call update(grads, state, params)")
            if value is None and "loss" in inputs:
                raise ValueError("this LA-PID reads the loss: call update(grads, state, params, value=loss)")
            layers = Packing(grads)
            if cue_count and (cues is None or cues.shape != (cue_count, layers.count)):
                given = "none" if cues is None else cues.shape
                raise UserError(
                    f"this LA-PID reads cues of shape {(cue_count, layers.count)}, and got {given}"
                )
            step = _Step(layers.pack(params), layers.pack(grads), state.pid.previous, value)
            seen = jnp.stack(
                [jnp.broadcast_to(measure(layers, step), layers.count) for measure in statistics]
            )
            if shared:
                known = cues if cue_count and cues is not None else _shapes(grads)
                factors, places = _wide(_shared_outputs(learned["generator"], seen, known, state.pid.count))
            else:
                outputs = base.apply_network(learned["generator"], seen.ravel())
                # Adam moves a sum over many units far faster than it moves the table.
                factors, places = _wide(outputs / seen.size**0.5) if wide else _sigmoid(outputs)
            table = jnp.exp(base.row(learned["log_base"], state.pid.count))
            rows = list(jnp.broadcast_to(table, (len(rates), layers.count)))
            for position, factor in zip(scaled, factors.reshape(len(scaled), -1), strict=True):
                rows[position] *= factor
            gains = jnp.stack([rows[used.index(i)] if i in used else 0 * rows[0] for i in range(3)])
            kp, ki, kd = layers.spread(-gains)
            updates, pid = scale_by_pid(kp, ki, kd, decay, accumulate=accumulate).update(step.grad, state.pid)
            if leak:  # Never past zero, however large.
                updates += layers.spread(jnp.expm1(-rows[-1])) * step.weight
            reported = gains, jnp.mean(jnp.abs(places) > _SATURATED)
            return layers.unpack(updates), LaPidState(pid, *(x.astype(state.gains.dtype) for x in reported))

        tx = optax.GradientTransformationExtraArgs(init_state, update)
        return tx if shared else on_named(learned["layers"], tx)

    return base.Rule(init, optimizer)
