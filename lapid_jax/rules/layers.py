"""A rule that is learned for particular layers keeps their names, and acts on no others."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from lapid_jax.errors import UserError, some
from lapid_jax.parts import trainable
from lapid_jax.weights import PyTree, named_arrays

Layers = dict[str, tuple[()]]
"""Keys such as `"0 block1/kernel"`. As a pytree it has no leaves, so `grad` and optimizers pass it on untouched."""


def arrays_of(params: PyTree) -> PyTree:
    """What a rule's `init` works on, of parameters, their shapes, or a whole model."""
    has_shapes = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params))
    arrays = params if has_shapes else trainable(params)
    if not jax.tree.leaves(arrays):
        raise UserError("params has no arrays, so there is nothing for a rule to adapt")
    return arrays


def layers_of(params: PyTree) -> Layers:
    """Their names, each after its column in a rule's tables."""
    return {f"{column} {name}": () for column, name in enumerate(named_arrays(params))}


def check_names(learned_for: Sequence[str], given: Sequence[str]) -> None:
    """Refuses other layers than those that a rule was learned for."""
    missing, unknown = sorted(set(learned_for) - set(given)), sorted(set(given) - set(learned_for))
    if missing or unknown:
        faults = [f"these lack {some(missing)}"] if missing else []
        faults += [f"these also have {some(unknown)}"] if unknown else []
        raise UserError(
            f"the rule was learned for the layers {some(learned_for, 8)}, but {' and '.join(faults)}. "
            "rules.lapid(shared=True) fits any model"
        )


def on_named(layers: Layers, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`tx`, which takes a list of layers in the order of its tables, on any tree that has those names."""
    columns = sorted((int(column), name) for column, _, name in (key.partition(" ") for key in layers))
    names, inner = [name for _, name in columns], optax.with_extra_args_support(tx)

    def listed(tree: PyTree) -> list[PyTree]:
        arrays = named_arrays(tree)
        check_names(names, list(arrays))
        return [arrays[name] for name in names]

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> tuple[PyTree, PyTree]:
        updates, state = inner.update(
            listed(grads), state, None if params is None else listed(params), **extra
        )
        by_name = dict(zip(names, updates, strict=True))
        return jax.tree.unflatten(
            jax.tree.structure(grads), [by_name[name] for name in named_arrays(grads)]
        ), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(listed(params)), update)
