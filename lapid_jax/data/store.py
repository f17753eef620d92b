"""Decoded images in one memory-mapped file, grouped by split and class, and cached."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from tqdm import tqdm

from lapid_jax.data.archives import Spool
from lapid_jax.data.classes import Found
from lapid_jax.data.images import ImageShape, levels_of, read_images, unreadable
from lapid_jax.data.tree import stamp
from lapid_jax.data.twins import Twins
from lapid_jax.errors import UserError, some
from lapid_jax.files import cache_folder, write_whole
from lapid_jax.locks import exclusive
from lapid_jax.text import printable

# Raise it when decoding or ordering changes, so that old caches are rebuilt.
_LAYOUT = 2
_INDEX, _IMAGES = "index.json", "images.u8"

log = logging.getLogger(__name__)


class Split(NamedTuple):
    """Class `i` is `images[starts[i] : starts[i] + counts[i]]`."""

    images: np.ndarray
    names: list[str]
    starts: np.ndarray
    counts: np.ndarray
    digest: str
    """Of the pixels, whatever form they were read from."""
    store: np.ndarray
    """The images of all splits, among which these begin at `first`."""
    first: int = 0
    other_images: bool = False
    """Whether it is a mini-ImageNet of other images than the published one."""
    origins: tuple[str, ...] = ()
    """In a mixture, each class's source."""
    weights: Mapping[str, float] = {}
    """In a mixture, how often each source is drawn."""

    def without(self, names: Collection[str]) -> "Split":
        """The same split, less those classes."""
        kept = [index for index, name in enumerate(self.names) if name not in names]
        return self._replace(
            names=[self.names[i] for i in kept],
            starts=self.starts[kept],
            counts=self.counts[kept],
            origins=tuple(self.origins[i] for i in kept if self.origins),
        )


def pooled(splits: Sequence[Split]) -> Split:
    """All their classes as one split, in the order of their names."""
    names = [name for split in splits for name in split.names]
    order = np.argsort(names)
    starts = np.concatenate([split.first + split.starts for split in splits])
    counts = np.concatenate([split.counts for split in splits])
    digest = hashlib.sha256("".join(split.digest for split in splits).encode()).hexdigest()
    return Split(splits[0].store, sorted(names), starts[order], counts[order], digest, splits[0].store)


class _Index(TypedDict):
    """What describes a cached file of pixels."""

    version: list[object]
    bytes: int
    counts: dict[str, dict[str, int]]
    digests: dict[str, str]
    notes: list[str]
    other_images: bool
    watched: dict[str, list[int]]


def _mapped(folder: Path, fingerprint: str, shape: ImageShape) -> tuple[_Index, np.ndarray] | None:
    """The cache, if it is whole and up to date. This takes no lock, so it serves a read-only cache too."""
    try:
        text = (folder / _INDEX).read_text()
        index, pixels = json.loads(text), np.memmap(folder / _IMAGES, np.uint8, "r")
        current = index["version"] == [_LAYOUT, fingerprint] and index["bytes"] == pixels.size
        current &= all(list(stamp(Path(file))) == then for file, then in index["watched"].items())
        # A rebuild removes the index first, so an unchanged one belongs to those pixels.
        if current and index.keys() == _Index.__required_keys__ and (folder / _INDEX).read_text() == text:
            return index, pixels.reshape(-1, shape.size, shape.size, shape.channels)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _build(folder: Path, fingerprint: str, shape: ImageShape, find: Callable[[Spool], Found]) -> None:
    log.info("reading the images into the cache")
    scratch = folder / "scratch"
    (folder / _INDEX).unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        found = find(Spool(scratch))
        watched = {file: list(stamp(Path(file))) for file in found.watched}
        counts, digests, notes = _decode(found, shape, scratch / _IMAGES)
        # A rename, so that a run which has the old file mapped keeps reading it.
        (scratch / _IMAGES).replace(folder / _IMAGES)
    finally:
        shutil.rmtree(scratch)
    size, notes = (folder / _IMAGES).stat().st_size, [*found.notes, *notes]
    index = _Index(
        version=[_LAYOUT, fingerprint],
        bytes=size,
        counts=counts,
        digests=digests,
        notes=notes,
        other_images=found.other_images,
        watched=watched,
    )
    write_whole(folder / _INDEX, json.dumps(index))


def cached_store(
    source: object, fingerprint: str, shape: ImageShape, find: Callable[[Spool], Found]
) -> dict[str, Split]:
    """The store of `source`, which `find` lists again only if `fingerprint` has changed."""
    folder = cache_folder() / "stores" / hashlib.sha256(ascii((source, *shape)).encode()).hexdigest()[:16]
    if not (cached := _mapped(folder, fingerprint, shape)):
        folder.mkdir(parents=True, exist_ok=True)
        with exclusive(folder / "lock", wait=True):
            if not _mapped(folder, fingerprint, shape):  # Another process may have built it meanwhile.
                _build(folder, fingerprint, shape, find)
            if not (cached := _mapped(folder, fingerprint, shape)):
                raise UserError("the images changed while they were read; try again")
    index, images = cached
    for note in index["notes"]:
        log.warning("%s", printable(note))
    store, first = {}, 0
    for name, by_class in index["counts"].items():
        counts = np.array(list(by_class.values()), np.int32)
        starts, own = np.cumsum(counts, dtype=np.int32) - counts, images[first : first + counts.sum()]
        store[name] = Split(
            own, list(by_class), starts, counts, index["digests"][name], images, first, index["other_images"]
        )
        first += len(own)
    return store


def _decode(
    found: Found, shape: ImageShape, path: Path, barred: Collection[bytes] = ()
) -> tuple[dict[str, dict[str, int]], dict[str, str], list[str]]:
    """Writes the pixels of all but the `barred` pictures. Gives each split's counts and digest, and any notes."""
    everything = [
        picture for classes in found.splits.values() for pictures in classes.values() for picture in pictures
    ]
    needed, free = len(everything) * shape.size**2 * shape.channels, shutil.disk_usage(path.parent).free
    if not everything:
        raise UserError("the source holds no labelled images")
    if needed > free:
        raise UserError(
            f"the decoded images need {needed / 1e9:.0f} GB, and the cache's disk has {free / 1e9:.0f} GB free; "
            "lower data.image_size, or set LAPID_CACHE"
        )
    levels = {} if found.is_benchmark else levels_of(everything)
    counts: dict[str, dict[str, int]] = {}
    digests, faults, twins, repeats = {}, list[str](), Twins(), 0
    with (
        path.open("wb") as file,
        tqdm(total=len(everything), desc="decoding", unit="image", leave=False, disable=None) as bar,
    ):
        for split, classes in found.splits.items():
            counts[split], digest = {}, hashlib.sha256()
            for name, pictures in classes.items():
                pixels, class_faults = read_images(pictures, shape, levels)
                faults += class_faults.values()
                # Ordered by content, so that episodes do not depend on the form the data came in.
                keys = [
                    twins.add(image, picture, name, found.filed.get(name, ""))
                    for image, picture in zip(pixels, pictures, strict=True)
                ]
                by_key = dict(zip(keys, pixels, strict=True))
                # A copy of a support image must not become a query. But Omniglot and CIFAR-100 have
                # a few twins of their own, and a benchmark's classes must keep their size.
                own_twins = found.is_benchmark and len(by_key) >= 0.95 * len(keys)
                repeats += 0 if own_twins else len(keys) - len(by_key)
                kept = [key for key in sorted(keys if own_twins else by_key) if key not in barred]
                for key in kept:
                    file.write(by_key[key])
                    digest.update(key)
                counts[split][name] = len(kept)
                bar.update(len(pictures))
            digests[split] = digest.hexdigest()
    if faults:
        raise unreadable(faults)
    notes = (
        [f"{repeats} image(s) repeat another of their class exactly, and are kept once"] if repeats else []
    )
    if found.is_benchmark or not twins.clashes:
        return counts, digests, notes
    if twins.across_splits:
        raise UserError(f"the same picture stands in two splits: {some(twins.across_splits)}; keep it in one")
    if not barred:
        return _decode(found, shape, path, twins.clashes)
    if not any(sum(split.values()) for split in counts.values()):
        raise UserError(f"every picture stands in two classes, such as {some(twins.clashes.values(), 1)}")
    said = f"left out {len(barred)} picture(s) that stand in two classes: {some(twins.clashes.values())}"
    return counts, digests, [*notes, said]
