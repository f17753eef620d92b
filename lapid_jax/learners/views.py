"""Scores an image from several views of it, as `eval.views` asks."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from lapid_jax.data import augmentation
from lapid_jax.settings import Change, Group, setting


@dataclass(frozen=True)
class Views(Group):
    """Each view of a support image is one more example, and a query's logits are the mean over its views."""

    number: int = setting(
        1,
        "Shifted copies of each image, in scoring and prediction",
        Change.EVALUATION,
        low=1,
        high=9,
        key="eval.views",
    )
    mirror: augmentation.Augment = False
    """Only a model that was trained on mirror images is shown them."""

    def of(self, images: jax.Array) -> jax.Array:
        """All the views, in one batch."""
        return augmentation.views(images, self.number, self.mirror)

    def labels(self, labels: jax.Array) -> jax.Array:
        """The labels of that batch."""
        return jnp.tile(labels, self.number)

    def merge(self, logits: jax.Array) -> jax.Array:
        """From logits of that batch, as `(..., views × images, classes)`, to those of the images."""
        return logits.reshape(*logits.shape[:-2], self.number, -1, logits.shape[-1]).mean(-3)
