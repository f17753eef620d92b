"""The differentiable inner loop."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from lapid_jax import adjoints
from lapid_jax.adjoints.base import Adjoint, Carry, Loop, Objective, step_if
from lapid_jax.adjoints.checkpointed import kept
from lapid_jax.parts import Parts, parts_of
from lapid_jax.tracing import with_finite_roots
from lapid_jax.weights import PyTree, named_arrays

_USUAL_STEPS = 5


class InnerStep(NamedTuple):
    """What a probe sees of one step. Of a model with other leaves, it sees the `trainable` part."""

    params: PyTree
    """The parameters before the update, at which `loss`, `aux` and `grads` were taken."""
    loss: jax.Array
    aux: PyTree
    grads: PyTree
    state: optax.OptState
    """The optimizer's state after the update."""
    updated: PyTree
    """The parameters after the update."""


def adapt(
    loss_fn: Callable[..., PyTree],
    params: PyTree,
    tx: optax.GradientTransformation,
    steps: int | jax.Array | None = None,
    *,
    inputs: PyTree = None,
    has_aux: bool = False,
    probe: Callable[[InnerStep], PyTree] | None = None,
    first_order: bool = False,
    remat: bool = False,
    adjoint: Adjoint | None = None,
    state: optax.OptState | None = None,
    return_state: bool = False,
    model_state: PyTree = None,
    until: Callable[[InnerStep], jax.Array] | None = None,
    max_steps: int | None = None,
) -> PyTree:
    """Takes optimizer steps, in one differentiable loop.

    `tx.update` gets optax's usual extra arguments `value`, `grad` and `value_fn`, and also `aux`.

    Args:
        loss_fn: `loss_fn(params)`. After `params` it gets `model_state` and a row of `inputs`, if given.
        params: Any pytree, whose floating-point leaves adapt, or a whole Flax NNX or Equinox model.
        tx: An optax transformation, such as `rule.optimizer(learned)`.
        steps: How many updates to make, which may be zero or traced. By default one for each row of `inputs`, or 5.
        inputs: A pytree whose leaves have one row a step, such as keys or mini-batches.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        probe: A function of each `InnerStep`, whose values are stacked and returned. A step not taken gives zeros.
        first_order: Treat the inner gradients as constants when differentiating.
        remat: Short for `adjoints.checkpointed(adjoint)`, so that memory barely grows with `steps`.
        adjoint: How to differentiate, from `lapid_jax.adjoints`.
        state: The optimizer's state to go on from, in place of a fresh one.
        return_state: Whether to return the optimizer's last state.
        model_state: What the model changes as it runs, such as batch statistics. `loss_fn` then returns
            `(loss, model_state)`, or with `has_aux`, `(loss, (model_state, aux))`. An NNX model holds its own.
        until: A test of each `InnerStep`. The first step that passes it is the last.
        max_steps: A bound on `steps`, as the rows of `inputs` are. Reverse mode and a probe need one on a traced count.

    Returns:
        The adapted parameters. If any are asked for, a tuple of those and then the model's state, the optimizer's
        state and the probe's values.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, lapid_jax
        >>> def after(rate):
        ...     return lapid_jax.adapt(jnp.square, jnp.array(1.0), optax.sgd(rate), steps=2)
        >>> print(after(0.25), jax.grad(after)(0.25))
        0.25 -2.0
    """
    _check_arguments(params, tx)
    length, count = _steps(steps, inputs, max_steps)
    if until and steps is None and inputs is None and max_steps is None:
        raise ValueError("until needs a limit: give steps, max_steps or inputs")
    if length is None and probe:
        raise ValueError("a probe of a traced number of steps needs max_steps")
    way = adjoints.checkpointed(adjoint) if remat else adjoint or adjoints.unrolled()
    if first_order and not way.follows_steps:
        raise ValueError(
            "first_order has no meaning for the implicit adjoint, which does not follow the steps"
        )
    parts, optimizer = parts_of(params), optax.with_extra_args_support(tx)
    objective = _objective(loss_fn, parts, model_state is not None, inputs is not None, has_aux)

    def step(carry: Carry, row: PyTree) -> tuple[Carry, PyTree]:
        loss_of = objective(carry.model_state, row)
        (loss, (new_model_state, aux)), grads = way.gradient(loss_of, carry.params)
        # JAX's gradient of a complex parameter is the conjugate of the direction of ascent.
        grads = kept(jax.tree.map(jnp.conj, grads))
        if first_order:
            grads = jax.lax.stop_gradient(grads)
        if isinstance(grads, optax.LookaheadParams):
            grads = grads.fast

        def value_fn(candidate: PyTree, aux: PyTree = None) -> jax.Array:
            # optax's line searches pass on every extra argument, and refuse one that is not taken.
            return loss_of(candidate)[0]

        extra = {"value": loss, "grad": grads, "value_fn": value_fn, "aux": aux}
        updates, new_state = with_finite_roots(
            lambda: optimizer.update(grads, carry.state, carry.params, **extra)
        )
        new_state = jax.tree.map(_in_type_of, carry.state, new_state)
        updated = optax.apply_updates(carry.params, updates)
        seen = InnerStep(carry.params, loss, aux, grads, new_state, updated)
        left = carry.steps_left
        if left is not None:
            left = jnp.where(until(seen), 0, left - 1) if until else left - 1
        return Carry(updated, new_state, new_model_state, left), probe(seen) if probe else None

    def step_unless_stopped(carry: Carry, row: PyTree) -> tuple[Carry, PyTree]:
        return (
            step(carry, row) if carry.steps_left is None else step_if(carry.steps_left > 0, step, carry, row)
        )

    first = jax.tree.map(jnp.asarray, parts.params)
    state = _fresh_state(optimizer, first) if state is None else state
    left = jnp.asarray(count, jnp.int32) if until or not isinstance(count, int) else None
    start = Carry(first, state, (parts.state, model_state), left)
    end, probed = way.run(Loop(step_unless_stopped, start, inputs, length, objective), way.runner)
    own_state, new_model_state = end.model_state
    results = [parts.join(end.params, own_state)]
    results += [new_model_state] if model_state is not None else []
    results += [end.state] if return_state else []
    results += [probed] if probe else []
    return tuple(results) if len(results) > 1 else results[0]


def _in_type_of(old: jax.Array, new: jax.Array) -> jax.Array:
    """A traced float32 hyperparameter must not widen a bfloat16 state, as a Python number does not."""
    before = jax.typeof(old)
    return new if before.weak_type or before.dtype == jax.typeof(new).dtype else new.astype(before.dtype)


def _objective(
    loss_fn: Callable[..., PyTree], parts: Parts, has_state: bool, has_inputs: bool, has_aux: bool
) -> Callable[[PyTree, PyTree], Objective]:
    """Every form of `loss_fn` as one, which gives `(loss, (new model state, aux))`."""

    def at(model_state: PyTree, row: PyTree) -> Objective:
        own_state, given_state = model_state

        def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
            model = parts.join(params, own_state)
            result = loss_fn(model, *([given_state] if has_state else []), *([row] if has_inputs else []))
            rest: PyTree
            loss, rest = result if has_state or has_aux else (result, None)
            if has_state:
                new_state, aux = rest if has_aux else (rest, None)
            else:
                new_state, aux = None, rest
            return loss, ((parts.state_of(model), new_state), aux)

        return objective

    return at


def _steps(
    steps: int | jax.Array | None, inputs: PyTree, max_steps: int | None
) -> tuple[int | None, int | jax.Array]:
    """The loop's length, if it has a bound, and the number of steps to take."""
    rows = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(inputs)}
    if len(rows) > 1 or () in rows:
        raise ValueError("every leaf of inputs needs the same number of rows, one for each step")
    length = rows.pop()[0] if rows else max_steps
    if isinstance(steps, jax.core.Tracer):
        return length, steps if max_steps is None else jnp.minimum(steps, max_steps)
    usual = _USUAL_STEPS if length is None else length
    count = usual if steps is None else operator.index(steps)
    if count < 0:
        raise ValueError(f"steps must not be negative, got {count}")
    if max_steps is not None:  # So that it gives the same under `jit` as without.
        if length is not None and min(count, max_steps) > length:
            raise ValueError(f"steps is {count}, but inputs has only {length} rows")
        return length, jnp.asarray(min(count, max_steps))
    if length not in (None, count):
        raise ValueError(
            f"steps is {count}, but inputs has {length} rows; to use only the first, give max_steps"
        )
    return count, count


def _check_arguments(params: PyTree, tx: optax.GradientTransformation) -> None:
    if not hasattr(tx, "update"):
        raise TypeError(
            f"tx must be an optax transformation, not a {type(tx).__name__}: of a rule, pass rule.optimizer(learned)"
        )
    if any("batch_stats" in name.split("/") for name in named_arrays(params)):
        raise ValueError(
            "params holds Flax's batch_stats, which are not parameters: give them as model_state, "
            "or close over them if they should stay as they are"
        )


def _fresh_state(optimizer: optax.GradientTransformation, params: PyTree) -> optax.OptState:
    state = optimizer.init(params)
    if isinstance(state, optax.LookaheadState) and not isinstance(params, optax.LookaheadParams):
        raise TypeError(
            "optax.lookahead takes optax.LookaheadParams.init_synced(params), with a loss of their `fast`"
        )
    return state
