"""Episodes and mini-batches, each a pure function of a key."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax.data.store import Split
from lapid_jax.errors import UserError, some
from lapid_jax.settings import Change, Group, setting

UNUSED = -1


@dataclass(frozen=True)
class Episodes(Group, section="episode"):
    """The shape of a classification task."""

    ways: int = setting(5, "Classes", Change.EVALUATION, low=2, high=1000)
    shots: int = setting(1, "Support images a class", Change.EVALUATION, low=1, high=1000)
    queries: int = setting(15, "Query images a class", Change.EVALUATION, low=1, high=1000)
    vary: bool = setting(
        False, "Ways and shots are the most; a task has any number, and unequal shots", Change.EVALUATION
    )


class Episode(NamedTuple):
    """A classification task. Drawn, it holds row numbers; `load` turns them into images.

    An image whose label is `UNUSED` only fills the array, and counts in no loss or score.
    """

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
    for source in split.weights:
        if (count := split.origins.count(source)) < ways:
            raise UserError(
                f"{source} has {count} classes in the {name} split, and {ways}-way episodes come from one source; "
                "lower episode.ways, or take it out of data.sources"
            )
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


def _distinct(key: jax.Array, allowed: jax.Array, count: int) -> jax.Array:
    """`count` of the places that are allowed, in random order."""
    scores = jnp.where(allowed, jax.random.uniform(key, allowed.shape, jnp.float32), -1)
    return jax.lax.top_k(scores, count)[1]


def _of_one_source(key: jax.Array, split: Split) -> jax.Array:
    """Which classes an episode may have."""
    if not split.weights:
        return jnp.ones(len(split.names), bool)
    belongs = np.array(split.origins) == np.array(list(split.weights))[:, None]
    return jnp.asarray(belongs)[jax.random.categorical(key, np.log(list(split.weights.values())))]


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
    allowed = jnp.tile(_of_one_source(jax.random.fold_in(class_key, 1), split), options // real)
    if replace:
        picked = jnp.flatnonzero(allowed, size=options)[
            jax.random.randint(class_key, (ways,), 0, allowed.sum())
        ]
    else:
        picked = _distinct(class_key, allowed, ways)
    labels = jnp.argmax(picked[:, None] == picked, axis=1)
    starts, counts = (jnp.asarray(values)[picked % real] for values in (split.starts, split.counts))
    offsets = jax.vmap(lambda k, count: _distinct(k, jnp.arange(split.counts.max()) < count, shots + queries))
    rows = starts[:, None] + offsets(jax.random.split(image_key, ways), counts)
    return Episode(
        rows[:, :shots].ravel(),
        jnp.repeat(labels, shots),
        rows[:, shots:].ravel(),
        jnp.repeat(labels, queries),
        picked // real,
        jax.random.key_data(noise_key),
    )


def _filled(rows: jax.Array, labels: jax.Array, used: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Unused places repeat the used images in turn, so that normalisation sees no other image."""
    stand_ins = jnp.flatnonzero(used, size=len(used))[jnp.cumsum(~used) % used.sum()]
    return jnp.where(used, rows, rows[stand_ins]), jnp.where(used, labels, UNUSED)


def thinned(episode: Episode) -> Episode:
    """A drawn episode with only some of its classes and examples.

    Ways are uniform from 2. The greatest number of shots is log-uniform from 1: in half of the tasks
    every class has that many, and in the others each has any number up to it.
    """
    ways = len(episode.turns)
    shots = len(episode.support) // ways
    key = jax.random.fold_in(jax.random.wrap_key_data(episode.noise), 2**30)
    ways_key, most_key, each_key, equal_key = jax.random.split(key, 4)
    present = jnp.arange(ways) < jax.random.randint(ways_key, (), 2, ways + 1)
    most = jnp.minimum((shots + 1.0) ** jax.random.uniform(most_key), shots).astype(int)
    each = jnp.where(
        jax.random.bernoulli(equal_key), most, jax.random.randint(each_key, (ways,), 1, most + 1)
    )
    is_example = (jnp.arange(shots) < (each * present)[:, None]).ravel()
    is_query = jnp.repeat(present, len(episode.query) // ways)
    return Episode(
        *_filled(episode.support, episode.support_labels, is_example),
        *_filled(episode.query, episode.query_labels, is_query),
        episode.turns,
        episode.noise,
    )


def draw_batch(key: jax.Array, split: Split, size: int) -> Episode:
    """An ordinary mini-batch over all classes, as an episode with no queries."""
    class_key, image_key, noise_key = jax.random.split(key, 3)
    if split.weights:
        shares = [split.weights[source] / split.origins.count(source) for source in split.origins]
        labels = jax.random.categorical(class_key, np.log(shares), shape=(size,))
    else:
        labels = jax.random.randint(class_key, (size,), 0, len(split.names))
    offsets = jax.random.randint(image_key, (size,), 0, jnp.asarray(split.counts)[labels])
    rows = jnp.asarray(split.starts)[labels] + offsets
    return Episode(
        rows, labels, rows[:0], labels[:0], jnp.zeros(len(split.names), int), jax.random.key_data(noise_key)
    )


def load(images: Any, episode: Episode) -> Episode:
    """Replaces row numbers by images, from a device array or a memory map alike."""
    return episode._replace(support=images[episode.support], query=images[episode.query])
