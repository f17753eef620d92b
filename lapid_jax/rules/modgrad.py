"""ModGrad: the gradient is scaled, entry by entry, by a low-rank matrix generated for each task."""

import fnmatch
import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax

from lapid_jax.controller import scale_by_pid
from lapid_jax.errors import UserError
from lapid_jax.rules import base
from lapid_jax.rules.layers import check_names
from lapid_jax.settings import Change, Setting, Traits, says
from lapid_jax.weights import PyTree


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _names(params: PyTree) -> list[str]:
    return [_name(path) for path, _ in jax.tree.leaves_with_path(params)]


def _init_sister(key: jax.Array, context: int, hidden: int, size: int, rank: int) -> dict[str, jax.Array]:
    network_key, output_key = jax.random.split(key)
    width = min(hidden, size)
    # With a zero last layer the context would stay zero for ever. The bias starts every vector, and so M, at 1.
    return base.init_network(network_key, context, width, 0) | {
        "output_kernel": jax.random.normal(output_key, (width, rank, 1 + size), float) / math.sqrt(width),
        "output_bias": jnp.ones((rank, 1 + size)).at[:, 0].set(0),
    }


def _modulator(sisters: list[dict[str, jax.Array]], context: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`relu(Σ_k a_k·h1_k·h2_kᵀ)`, or for a vector `relu(Σ_k a_k·h_k)`."""
    outputs = [base.apply_network(sister, context) for sister in sisters]
    attention = jax.nn.softmax(sum(output[:, 0] for output in outputs))
    columns = attention[:, None] * outputs[0][:, 1:]
    if len(outputs) == 1:
        return jax.nn.relu(columns.sum(0)).reshape(-1 if shape else ())
    return jax.nn.relu(outputs[1][:, 1:].T @ columns).reshape(*shape[:-1], -1)


def scale_by_modgrad(
    learned: PyTree, look_ahead: float, context_limit: float = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Replaces `g` by `M(ν) ⊙ g`, with `ν = −∇_ν L(θ − look_ahead·M(ν) ⊙ grad)` at `ν = 0`.

    Its `update` needs `params`, and the extra arguments `value_fn` and `grad`, which `adapt` gives.

    Args:
        learned: From `modgrad().init`.
        look_ahead: The rate of the trial step.
        context_limit: If positive, `ν` shrinks smoothly to a length below this, which bounds `M`.

    Returns:
        An `optax.GradientTransformationExtraArgs` whose updates have the gradient's sign.
    """

    def modulate(context: jax.Array, grads: PyTree) -> PyTree:
        def layer(path: jax.tree_util.KeyPath, grad: jax.Array) -> jax.Array:
            sisters = learned.get(_name(path))
            return grad * _modulator(sisters, context, grad.shape).astype(grad.dtype) if sisters else grad

        return jax.tree.map_with_path(layer, grads)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> tuple[PyTree, PyTree]:
        def after_trial(context: jax.Array) -> jax.Array:
            return extra["value_fn"](
                optax.tree.add_scale(params, -look_ahead, modulate(context, extra["grad"]))
            )

        check_names(list(learned), [name for name in _names(updates) if name in learned])
        zero = jnp.zeros_like(next(iter(learned.values()))[0]["hidden_kernel"][:, 0])
        context = -jax.grad(after_trial)(zero)
        if context_limit:
            context *= jax.lax.rsqrt(1 + jnp.sum(context * context) / context_limit**2)
        return modulate(context, updates), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


@says(Traits(looks_ahead=True))
@base.savable
def modgrad(
    learning_rate: float = 0.1,
    rank: Annotated[int, Setting("Of the modulator, before its ReLU", low=1, high=1000)] = 5,
    context: Annotated[int, Setting("The length of the context ν", low=1, high=100_000)] = 300,
    hidden: Annotated[int, Setting("The most hidden units in a sister network", low=1, high=100_000)] = 64,
    modulated: Annotated[Sequence[str], Setting("Patterns for the layers to modulate")] = ("*",),
    then_pid: Annotated[bool, Setting("Pass the modulated gradient through PID", Change.EVALUATION)] = False,
    context_limit: Annotated[
        float, Setting("If positive, bounds the length of ν", Change.EVALUATION, 0)
    ] = 0.0,
) -> base.Rule:
    """ModGrad. Untrained, it is close to SGD, and the layers that it does not modulate take plain steps.

    `learning_rate` is of the step, and of the trial step that finds the context. That grows with the square
    of the gradient, so without `context_limit` a loss such as a squared error can diverge.

    References:
        Simon et al., On Modulating the Gradient for Meta-Learning, ECCV 2020.
    """

    def chosen(params: PyTree) -> list[str]:
        return [
            name
            for name in _names(params)
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in modulated)
        ]

    def init(key: jax.Array, params: PyTree) -> PyTree:
        learned, names = {}, set(chosen(params))
        for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
            if _name(path) in names:
                # A kernel is a matrix of outputs × everything else, with a sister for each side.
                sizes = [leaf.shape[-1], math.prod(leaf.shape[:-1])] if leaf.ndim > 1 else [leaf.size]
                keys = jax.random.split(jax.random.fold_in(key, number), len(sizes))
                learned[_name(path)] = [
                    _init_sister(k, context, hidden, n, rank) for k, n in zip(keys, sizes, strict=True)
                ]
        if not learned:
            raise UserError(f"no adapted layer matches modulated={tuple(modulated)}")
        return learned

    def optimizer(learned: PyTree) -> optax.GradientTransformation:
        control = scale_by_pid() if then_pid else optax.identity()
        modulation = scale_by_modgrad(learned, learning_rate, context_limit)
        chain = optax.chain(modulation, control, optax.scale(-learning_rate))

        def init_state(params: PyTree) -> optax.OptState:
            check_names(list(learned), chosen(params))
            return chain.init(params)

        return chain._replace(init=init_state)

    return base.Rule(init, optimizer)
