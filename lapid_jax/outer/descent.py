"""AdamW or Muon on the mean meta-gradient, with clipping and cosine decay."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from lapid_jax.errors import UserError
from lapid_jax.outer.base import Outer, Situation, Update
from lapid_jax.outer.estimation import MetaGradient
from lapid_jax.settings import Group, Values, setting
from lapid_jax.weights import PyTree, Weights


def _of_model(weights: Weights, test: Callable[[jax.Array], bool]) -> PyTree:
    """`test` of each array of the model, and False for the rule's."""
    return jax.tree.map(test, weights) | {"rule": jax.tree.map(lambda _: False, weights["rule"])}


def _muon_or_adam(size: float) -> optax.GradientTransformation:
    """Orthogonalised momentum of that size for convolution kernels, and Adam for the rest."""
    as_matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    orthogonal = optax.contrib.scale_by_muon(
        beta=0.9, weight_dimension_numbers=lambda kernels: jax.tree.map(lambda _: as_matrix, kernels)
    )

    def labels(weights: Weights) -> PyTree:
        return jax.tree.map(
            lambda kernel: "muon" if kernel else "adam", _of_model(weights, lambda x: x.ndim == 4)
        )

    return optax.partition(
        {"muon": optax.chain(orthogonal, optax.scale(size)), "adam": optax.scale_by_adam()}, labels
    )


@dataclass(frozen=True)
class Descent(Group, section="train"):
    """The outer optimizer of a loss that can be differentiated."""

    learning_rate: float = setting(0.003, "The outer rate at the first step", low=0)
    final_learning_rate: float = setting(0.0, "Where its cosine decay ends", low=0)
    muon: float = setting(0.0, "If positive, Muon's rate for convolution kernels, as a multiple", low=0)
    weight_decay: float = setting(0.0, "Of the model's matrices and kernels", low=0)
    clip_norm: float = setting(10.0, "The meta-gradient's greatest norm; 0 for no limit", low=0)

    def __post_init__(self) -> None:
        if self.final_learning_rate > self.learning_rate:
            raise UserError(
                f"train.final_learning_rate ({self.final_learning_rate}) is above train.learning_rate; lower it too"
            )

    def _direction(self, numbers: Values) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(numbers["clip_norm"]) if self.clip_norm else optax.identity(),
            _muon_or_adam(numbers["muon"]) if self.muon else optax.scale_by_adam(),
            optax.add_decayed_weights(numbers["weight_decay"], lambda w: _of_model(w, lambda x: x.ndim > 1)),
        )

    def on(self, meta_gradient: MetaGradient) -> Outer:
        """The optimizer that follows those estimates."""

        def update(learned: Weights, state: PyTree, places: PyTree, now: Situation) -> Update:
            (grads, loss, outcome), places = meta_gradient.estimate(learned, places, now)
            updates, state = self._direction(now.hyperparameters).update(grads, state, learned)
            first, last = now.hyperparameters["learning_rate"], now.hyperparameters["final_learning_rate"]
            rate = last + (first - last) * (0.5 * (1 + jnp.cos(jnp.pi * now.progress)))
            return Update(
                optax.apply_updates(learned, optax.tree.scale(-rate, updates)), state, loss, outcome, places
            )

        return Outer(vars(self), self._direction(vars(self)).init, update, meta_gradient.init)
