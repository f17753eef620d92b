"""Domains of images as rows of features, and tasks of any ways and shots that each come from one domain."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from lapid_jax.data import layout
from lapid_jax.data.archives import Spool
from lapid_jax.data.classes import by_class
from lapid_jax.data.episodes import UNUSED, Episode
from lapid_jax.data.images import ImageShape, Picture, levels_of, read_images, unreadable
from lapid_jax.data.tree import Tree
from lapid_jax.errors import UserError, some
from lapid_jax.settings import Change, Group, setting

MAX_CLASSES, MAX_IMAGES = 100, 60
"""That are taken of a domain, and of a class."""


class Pool(NamedTuple):
    """Class `c` of domain `d` is the `counts[d, c]` images from `starts[d, c]`. A missing class has none."""

    features: np.ndarray
    """`(images, 1 + copies, features)`."""
    starts: np.ndarray
    counts: np.ndarray
    digest: str


def _spread_over(items: Sequence[Picture], most: int) -> list[Picture]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(len(items), most)).astype(int)]


def classes_in(domain: Path, shape: ImageShape) -> Iterator[np.ndarray]:
    """The distinct images of each class of a folder, an archive or a list."""
    with tempfile.TemporaryDirectory() as scratch:
        found = by_class(layout.examples_in(Tree.scan(domain), Spool(Path(scratch)), 0))
        if len(found) < 2:
            raise UserError(
                f"the domain {domain} needs at least two classes, and has {some(found) or 'none'}"
            )
        classes = {name: _spread_over(found[name], MAX_IMAGES) for name in list(found)[:MAX_CLASSES]}
        levels = levels_of([picture for pictures in classes.values() for picture in pictures])
        for name, pictures in tqdm(
            classes.items(), desc=domain.name, unit="class", leave=False, disable=None
        ):
            pixels, faults = read_images(pictures, shape, levels)
            if faults:
                raise unreadable(list(faults.values()))
            distinct = {hashlib.sha256(image.data).digest(): image for image in pixels}
            if len(distinct) < 2:
                raise UserError(
                    f"the class {name} of {domain} needs two different images: an example and a query"
                )
            yield np.stack([distinct[key] for key in sorted(distinct)])


def pool(domains: Sequence[Path], shape: ImageShape, encode: Callable[[np.ndarray], np.ndarray]) -> Pool:
    """Reads and encodes those domains."""
    encoded, counts, digest = [], np.zeros((len(domains), MAX_CLASSES), np.int32), hashlib.sha256()
    for row, domain in enumerate(domains):
        for column, images in enumerate(classes_in(domain, shape)):
            encoded.append(encode(images))
            counts[row, column] = len(images)
            digest.update(images.data)
    digest.update(counts.data)
    starts = counts.cumsum(dtype=np.int32).reshape(counts.shape) - counts
    return Pool(np.concatenate(encoded), starts, counts, digest.hexdigest())


def _log_uniform(key: jax.Array, low: int, high: jax.Array) -> jax.Array:
    """A whole number from `low` to `high`."""
    return jnp.clip(low * ((high + 1) / low) ** jax.random.uniform(key), low, high).astype(int)


@dataclass(frozen=True)
class AnyShape(Group, section="episode"):
    """The largest task."""

    ways: int = setting(50, "The most classes", Change.EVALUATION, low=2, high=MAX_CLASSES)
    shots: int = setting(50, "The most examples of a class", Change.EVALUATION, low=1, high=MAX_IMAGES - 1)
    images: int = setting(
        100, "The most examples of a task, and its queries", Change.EVALUATION, low=2, high=5000
    )

    def draw(self, key: jax.Array, pool: Pool) -> Episode:
        """Ways and the greatest shots are log-uniform. In half of the tasks, classes have any number up to that.

        Its rows are those of the pool's features, with the copies counted.
        """
        domain_key, ways_key, class_key, most_key, each_key, equal_key, order_key, noise = jax.random.split(
            key, 8
        )
        domain = jax.random.randint(domain_key, (), 0, len(pool.counts))
        starts, counts = (jnp.asarray(table)[domain] for table in (pool.starts, pool.counts))
        ways = _log_uniform(ways_key, 2, jnp.minimum(jnp.count_nonzero(counts), min(self.ways, self.images)))
        picked = jax.lax.top_k(jax.random.uniform(class_key, counts.shape) + (counts > 0), self.ways)[1]
        starts, counts = starts[picked], counts[picked] * (jnp.arange(self.ways) < ways)
        room = jnp.minimum(jnp.minimum(self.images // ways, self.shots), counts.max() - 1)
        most = _log_uniform(most_key, 1, room)
        unequal = jax.random.randint(each_key, counts.shape, 1, most + 1)
        shots = jnp.minimum(jnp.where(jax.random.bernoulli(equal_key), most, unequal), counts - 1)[:, None]
        places = jnp.arange(max(MAX_IMAGES, self.images))
        exists = places < counts[:, None]
        rows = starts[:, None] + jnp.argsort(jax.random.uniform(order_key, exists.shape) + 2 * ~exists)

        def first(wanted: jax.Array, rank: jax.Array) -> tuple[jax.Array, jax.Array]:
            """The wanted images of the lowest ranks, so that the classes take turns."""
            chosen = jnp.argsort(jnp.where(wanted, rank, len(places)).ravel())[: self.images]
            used = wanted.ravel()[chosen]
            originals = rows.ravel()[chosen] * used * pool.features.shape[1]
            return originals, jnp.where(used, chosen // len(places), UNUSED)

        support, labels = first(places < shots, places)
        queries = first(exists & (places >= shots), places - shots)
        views = support[:, None] + jnp.arange(pool.features.shape[1])
        return Episode(views, labels, *queries, jnp.zeros(0, int), jax.random.key_data(noise))
