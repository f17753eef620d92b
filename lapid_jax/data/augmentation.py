"""Variations of a batch of `(N, H, W, C)` images, with pixels from 0 to 255."""

from dataclasses import dataclass
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from lapid_jax.data.episodes import Episode
from lapid_jax.settings import Change, Group, Setting, setting

Augment = Annotated[
    bool, Setting("Mirror and shift training images, and mirror views", Change.EVALUATION, key="data.augment")
]
_DIRECTIONS = np.array([(0, 0), (1, 1), (-1, -1), (1, -1), (-1, 1), (0, 1), (0, -1), (1, 0), (-1, 0)])


def rotate(images: jax.Array, turns: jax.Array) -> jax.Array:
    """Turns each image by its own number of quarter turns."""
    options = jnp.stack([jnp.rot90(images, k, (1, 2)) for k in range(4)])
    return options[turns, jnp.arange(len(images))]


def _moved(images: jax.Array, shifts: jax.Array | np.ndarray, mirrored: jax.Array | np.ndarray) -> jax.Array:
    """Each image with its column of `shifts`, reflected at the border, and mirrored where asked."""
    count, size = images.shape[:2]
    rows, columns = size - 1 - jnp.abs(size - 1 - jnp.abs(jnp.arange(size) + shifts))
    columns = jnp.where(mirrored, columns[:, ::-1], columns)
    return images[jnp.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]


def mirror_and_shift(key: jax.Array, images: jax.Array) -> jax.Array:
    """Mirrors each image at random, and shifts it by up to an eighth of its size."""
    count, size = images.shape[:2]
    flip_key, shift_key = jax.random.split(key)
    shifts = jax.random.randint(shift_key, (2, count, 1), -(size // 8), size // 8 + 1)
    return _moved(images, shifts, jax.random.bernoulli(flip_key, shape=(count, 1)))


def views(images: jax.Array, count: int, mirror: bool) -> jax.Array:
    """The batch, then fixed variations of it: shifted by a sixteenth, and with `mirror` every other one mirrored."""
    if count == 1:
        return images
    number = np.repeat(np.arange(count), len(images))[:, None]
    shifts = _DIRECTIONS.T[:, number // (1 + mirror)] * max(images.shape[1] // 16, 1)
    return _moved(jnp.tile(images, (count, 1, 1, 1)), shifts, mirror & (number % 2 == 1))


def warp(key: jax.Array, images: jax.Array, strength: float) -> jax.Array:
    """Zooms, turns, shears and shifts each image at random. The border's pixels fill what comes into view."""
    count, size = images.shape[:2]
    # A random matrix near the identity does the first three at once.
    draws = strength * jax.random.uniform(key, (2, 3, count, 1, 1), minval=-1)
    grid = np.arange(size) - (size - 1) / 2
    linear = np.eye(2)[..., None, None, None] + 0.4 * draws[:, :2]
    place = linear[:, 0] * grid[:, None] + linear[:, 1] * grid + 0.2 * size * draws[:, 2] - grid[0]
    sample = jax.vmap(lambda plane, at: map_coordinates(plane, list(at), 1, "nearest"), (2, None), 2)
    return jax.vmap(sample, (0, 1))(images.astype(float), place)


def jitter(key: jax.Array, images: jax.Array, strength: float) -> jax.Array:
    """Scales each image's saturation, contrast and brightness at random, by up to that share."""
    saturation, contrast, brightness = 1 + strength * jax.random.uniform(
        key, (3, len(images), 1, 1, 1), minval=-1
    )
    grey = images.mean(3, float, keepdims=True)
    level = grey.mean((1, 2), keepdims=True)
    return jnp.clip(brightness * (level + contrast * (grey - level + saturation * (images - grey))), 0, 255)


@dataclass(frozen=True)
class Augmentation(Group, section="data"):
    """What is done to training images."""

    rotations: bool = setting(False, "Quarter turns of training classes count as new classes")
    augment: Augment = False
    warp: float = setting(0.0, "The strength of random zooms, turns and shears", low=0, high=1)
    jitter: float = setting(0.0, "The strength of random changes of colour", low=0, high=1)

    def _varied(self, key: jax.Array, images: jax.Array, turns: jax.Array) -> jax.Array:
        images = rotate(images, turns) if self.rotations else images
        images = mirror_and_shift(key, images) if self.augment else images
        images = jitter(jax.random.fold_in(key, 3), images, self.jitter) if self.jitter else images
        return warp(jax.random.fold_in(key, 2), images, self.warp) if self.warp else images

    def of(self, task: Episode) -> Episode:
        """A training task, varied."""
        support_key, query_key = jax.random.split(jax.random.wrap_key_data(task.noise))
        return task._replace(
            support=self._varied(support_key, task.support, task.turns[task.support_labels]),
            query=self._varied(query_key, task.query, task.turns[task.query_labels]),
        )
