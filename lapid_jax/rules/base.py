"""What a rule is, and the pieces that learned rules share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
import optax

from lapid_jax.rules.layers import arrays_of
from lapid_jax.settings import Change, Setting
from lapid_jax.weights import PyTree

Arguments = ParamSpec("Arguments")
Decay = Annotated[float, Setting("The α with which the controller's sums forget", Change.EVALUATION, 0, 1)]
Accumulate = Annotated[bool, Setting("False keeps one step of memory, as LA-PID++ does", Change.EVALUATION)]


class Rule(NamedTuple):
    """An inner optimizer that may have parameters of its own."""

    init: Callable[[jax.Array, PyTree], PyTree]
    """`init(key, params)` gives the pytree that the outer optimizer learns."""
    optimizer: Callable[[PyTree], optax.GradientTransformation]
    """`optimizer(learned)` gives the transformation for `adapt`."""


def savable(factory: Callable[Arguments, Rule]) -> Callable[Arguments, Rule]:
    """Makes a built-in rule take whole models, and remember the call that made it, for `save_rule`."""

    @functools.wraps(factory)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Rule:
        rule, call = factory(*args, **kwargs), inspect.signature(factory).bind(*args, **kwargs)
        call.apply_defaults()  # So that a later default cannot change a saved rule.
        rule.optimizer.made_by = factory.__name__, call.arguments  # type: ignore[attr-defined]
        return rule._replace(init=lambda key, params: rule.init(key, arrays_of(params)))

    return make


def step_table(steps: int, params: PyTree, value: float | list[float]) -> jax.Array:
    """`value` repeated into shape `(steps, *value.shape, layers)`, with at least one row."""
    column = jnp.asarray(value, float)[..., None]
    return jnp.broadcast_to(column, (max(steps, 1), *column.shape[:-1], len(jax.tree.leaves(params))))


def row(table: jax.Array, step: jax.Array) -> jax.Array:
    """The row of a step. Steps past the end reuse the last."""
    return jnp.asarray(table)[jnp.minimum(step, len(table) - 1)]


def init_network(key: jax.Array, inputs: int, hidden: int, outputs: int) -> dict[str, jax.Array]:
    """A two-layer ReLU network whose output starts at zero, so that a rule starts from its plain form."""
    return {
        "hidden_kernel": jax.nn.initializers.lecun_normal()(key, (inputs, hidden), float),
        # Positive, so that the units are live even where every input is zero.
        "hidden_bias": jnp.full(hidden, 0.1, float),
        "output_kernel": jnp.zeros((hidden, outputs)),
        "output_bias": jnp.zeros(outputs),
    }


def apply_network(network: dict[str, jax.Array], inputs: jax.Array) -> jax.Array:
    """Runs the network of `init_network`, at full precision: its inputs differ little between tasks."""
    hidden = jax.nn.relu(
        jnp.matmul(inputs, network["hidden_kernel"], precision="highest") + network["hidden_bias"]
    )
    return jnp.tensordot(hidden, network["output_kernel"], 1, precision="highest") + network["output_bias"]


def stepwise(
    init: Callable[[PyTree], PyTree], update: Callable[..., tuple[PyTree, PyTree]]
) -> optax.GradientTransformation:
    """A transformation from `init(params)` and `update(grads, memory, params, step, **extra)`."""

    def update_and_count(grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> PyTree:
        step, memory = state
        updates, memory = update(grads, memory, params, step, **extra)
        return updates, (step + 1, memory)

    return optax.GradientTransformationExtraArgs(
        lambda params: (jnp.zeros([], jnp.int32), init(params)), update_and_count
    )


def counted(update: Callable[[PyTree, PyTree, jax.Array], PyTree]) -> optax.GradientTransformation:
    """A transformation from `update(grads, params, step)`, for rules whose only state is the step."""

    def stateless(
        grads: PyTree, memory: tuple[()], params: PyTree, step: jax.Array, **unused: object
    ) -> PyTree:
        return optax.tree.cast_like(update(grads, params, step), grads), memory

    return stepwise(lambda params: (), stateless)
