"""Episodes and mini-batches, each a pure function of a key."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lapid_jax.data.store import Split
from lapid_jax.errors import UserError, some
from lapid_jax.settings import Change, Group, setting


@dataclass(frozen=True)
class Episodes(Group, section="episode"):
    """The shape of a classification task."""

    ways: int = setting(5, "Classes", Change.EVALUATION, low=2, high=1000)
    shots: int = setting(1, "Support images a class", Change.EVALUATION, low=1, high=1000)
    queries: int = setting(15, "Query images a class", Change.EVALUATION, low=1, high=1000)


class Episode(NamedTuple):
    """A classification task. Drawn, it holds row numbers; `load` turns them into images."""

    support: Any
    support_labels: jax.Array
    query: Any
    query_labels: jax.Array
    turns: jax.Array
    """Quarter turns for each label: a rotated class counts as a new one."""
    noise: jax.Array
    """Key data, for augmentation and whatever else is random within the task."""


def check_split(split: Split, name: str, ways: int, images: int) -> None:
    """Refuses a split that cannot fill an episode."""
    if len(split.names) < ways:
        raise UserError(
            f"the {name} split has {len(split.names)} classes, too few: {ways}-way episodes need {ways} in each of "
            "train, val and test. Lower episode.ways, or use `lapid predict`, which needs no training"
        )
    if short := [
        f"{label} ({count})" for label, count in zip(split.names, split.counts, strict=True) if count < images
    ]:
        raise UserError(
            f"an episode needs {images} distinct images a class (episode.shots + episode.queries), "
            f"and these have too few: {some(short)}"
        )


def _distinct(key: jax.Array, size: jax.Array | int, count: int, most: int) -> jax.Array:
    """`count` of the numbers below `size <= most`, in random order."""
    scores = jnp.where(jnp.arange(most) < size, jax.random.uniform(key, (most,), jnp.float32), -1)
    return jax.lax.top_k(scores, count)[1]


def draw_episode(
    key: jax.Array,
    split: Split,
    ways: int,
    shots: int,
    queries: int,
    rotations: bool = False,
    replace: bool = False,
) -> Episode:
    """Distinct classes in shuffled order, with disjoint support and query images.

    With `replace`, classes are drawn as LA-PID's released code draws them: a class that comes up
    twice gets images twice, independently, under one label, and another label goes unused.
    """
    class_key, image_key, noise_key = jax.random.split(key, 3)
    real = len(split.names)
    options = real * (4 if rotations else 1)
    picked = (
        jax.random.randint(class_key, (ways,), 0, options)
        if replace
        else _distinct(class_key, options, ways, options)
    )
    labels = jnp.argmax(picked[:, None] == picked, axis=1)
    starts, counts = (jnp.asarray(values)[picked % real] for values in (split.starts, split.counts))
    offsets = jax.vmap(lambda k, count: _distinct(k, count, shots + queries, int(split.counts.max())))
    rows = starts[:, None] + offsets(jax.random.split(image_key, ways), counts)
    return Episode(
        rows[:, :shots].ravel(),
        jnp.repeat(labels, shots),
        rows[:, shots:].ravel(),
        jnp.repeat(labels, queries),
        picked // real,
        jax.random.key_data(noise_key),
    )


def draw_batch(key: jax.Array, split: Split, size: int) -> Episode:
    """An ordinary mini-batch over all classes, as an episode with no queries."""
    class_key, image_key, noise_key = jax.random.split(key, 3)
    labels = jax.random.randint(class_key, (size,), 0, len(split.names))
    offsets = jax.random.randint(image_key, (size,), 0, jnp.asarray(split.counts)[labels])
    rows = jnp.asarray(split.starts)[labels] + offsets
    return Episode(
        rows, labels, rows[:0], labels[:0], jnp.zeros(len(split.names), int), jax.random.key_data(noise_key)
    )


def load(images: Any, episode: Episode) -> Episode:
    """Replaces row numbers by images, from a device array or a memory map alike."""
    return episode._replace(support=images[episode.support], query=images[episode.query])
