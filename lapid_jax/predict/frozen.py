"""A few-shot head on fixed, pretrained features."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from lapid_jax.controller import pid
from lapid_jax.inner_loop import adapt
from lapid_jax.models.heads import HEADS, balanced_loss, unit
from lapid_jax.weights import Params


class Recipe(NamedTuple):
    """How the head is adapted. With no steps it stays at the class means."""

    steps: int = 50
    learning_rate: float = 0.03
    scale: float = 10.0
    """Turns cosines into logits."""


class FrozenHead(NamedTuple):
    """Cosine scores of features, measured from the support set's centre."""

    centre: jax.Array
    log_scale: jax.Array
    params: Params

    def logits(self, features: jax.Array) -> jax.Array:
        """A row of class scores for each row of features."""
        return HEADS["cosine"].logits(
            {"log_scale": self.log_scale}, self.params, unit(features, 1) - self.centre
        )


def fit_head(features: jax.Array, labels: jax.Array, ways: int, recipe: Recipe) -> FrozenHead:
    """Starts at the class means, then adapts to the support set by the PID rule."""
    one_hot, directions = jax.nn.one_hot(labels, ways), unit(features, 1)
    # The mean of the class means, so that a class with many examples does not pull the centre to itself.
    centre = (one_hot.T @ directions / one_hot.sum(0)[:, None]).mean(0)
    head = FrozenHead(
        centre, jnp.log(recipe.scale), HEADS["cosine"].start({}, unit(directions - centre, 1), one_hot)
    )

    def loss(params: Params) -> jax.Array:
        # Summed over classes, so that each class's vector moves alike however many there are.
        return ways * balanced_loss(head._replace(params=params).logits(features), one_hot)

    return head._replace(params=adapt(loss, head.params, pid(recipe.learning_rate), recipe.steps))
