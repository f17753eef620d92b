"""Scores an image from several views of it, as `eval.views` asks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from lapid_jax.data import augmentation


class Views(NamedTuple):
    """Each view of a support image is one more example, and a query's logits are the mean over its views."""

    number: int
    mirror: bool

    @classmethod
    def from_config(cls, config: ConfigDict) -> "Views":
        """Only a model that was trained on mirror images is shown them."""
        return cls(config.eval.views, config.data.augment)

    def of(self, images: jax.Array) -> jax.Array:
        """All the views, in one batch."""
        return augmentation.views(images, self.number, self.mirror)

    def labels(self, labels: jax.Array) -> jax.Array:
        """The labels of that batch."""
        return jnp.tile(labels, self.number)

    def merge(self, logits: jax.Array) -> jax.Array:
        """From logits of that batch, as `(..., views × images, classes)`, to those of the images."""
        return logits.reshape(*logits.shape[:-2], self.number, -1, logits.shape[-1]).mean(-3)
