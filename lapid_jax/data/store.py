"""Decoded images in one memory-mapped file, grouped by split and class, and cached."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from tqdm import tqdm

from lapid_jax.data.classes import Splits
from lapid_jax.data.images import ImageShape, read_images, unreadable
from lapid_jax.files import cache_folder, write_whole

# Raise it when decoding or ordering changes, so that old caches are rebuilt.
_LAYOUT = 1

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

    def without(self, names: Collection[str]) -> "Split":
        """The same split, less those classes."""
        kept = [index for index, name in enumerate(self.names) if name not in names]
        return self._replace(
            names=[self.names[i] for i in kept], starts=self.starts[kept], counts=self.counts[kept]
        )


def pooled(splits: Sequence[Split]) -> Split:
    """All their classes as one split, in the order of their names."""
    names = [name for split in splits for name in split.names]
    order = np.argsort(names)
    starts = np.concatenate([split.first + split.starts for split in splits])
    counts = np.concatenate([split.counts for split in splits])
    digest = hashlib.sha256("".join(split.digest for split in splits).encode()).hexdigest()
    return Split(splits[0].store, sorted(names), starts[order], counts[order], digest, splits[0].store)


def cached_store(
    source: Any, fingerprint: str, shape: ImageShape, find: Callable[[Path], Splits], benchmark: bool = False
) -> dict[str, Split]:
    """The store of `source`, which `find(scratch_folder)` lists again only if `fingerprint` has changed."""
    folder = cache_folder() / "stores" / hashlib.sha256(ascii((source, *shape)).encode()).hexdigest()[:16]
    index_file, images_file, scratch = folder / "index.json", folder / "images.u8", folder / "scratch"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        index = json.loads(index_file.read_text()) if index_file.exists() and images_file.exists() else {}
        if index.get("version") != [_LAYOUT, fingerprint] or index["bytes"] != images_file.stat().st_size:
            log.info("reading the images into the cache")
            index_file.unlink(missing_ok=True)
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                splits = _decode(find(scratch), shape, scratch / images_file.name, benchmark)
                # A rename, so that a run which has the old file mapped keeps reading it.
                (scratch / images_file.name).replace(images_file)
            finally:
                shutil.rmtree(scratch)
            index = {"version": [_LAYOUT, fingerprint], "bytes": images_file.stat().st_size, "splits": splits}
            write_whole(index_file, json.dumps(index))
        images = np.memmap(images_file, np.uint8, "r").reshape(-1, shape.size, shape.size, shape.channels)
    store, first = {}, 0
    for name, split in index["splits"].items():
        counts = np.array(list(split["counts"].values()), np.int32)
        starts = np.cumsum(counts, dtype=np.int32) - counts
        store[name] = Split(
            images[first : first + counts.sum()],
            list(split["counts"]),
            starts,
            counts,
            split["digest"],
            images,
            first,
        )
        first += int(counts.sum())
    return store


def _decode(splits: Splits, shape: ImageShape, path: Path, benchmark: bool) -> dict[str, Any]:
    total = sum(len(pictures) for classes in splits.values() for pictures in classes.values())
    index: dict[str, Any] = {}
    faults: list[str] = []
    with (
        path.open("wb") as file,
        tqdm(total=total, desc="decoding", unit="image", leave=False, disable=None) as bar,
    ):
        for split, classes in splits.items():
            counts, digest = {}, hashlib.sha256()
            for name, pictures in classes.items():
                pixels, class_faults = read_images(pictures, shape)
                faults += class_faults.values()
                # Ordered by content, so that episodes do not depend on the form the data came in.
                keys = [hashlib.sha256(image).digest() for image in pixels]
                by_key = dict(zip(keys, pixels, strict=True))
                # A copy of a support image must not become a query. But Omniglot and CIFAR-100 have
                # a few twins of their own, and a benchmark's classes must keep their size.
                own_twins = benchmark and len(by_key) >= 0.95 * len(keys)
                kept = sorted(keys if own_twins else by_key)
                for key in kept:
                    file.write(by_key[key])
                    digest.update(key)
                counts[name] = len(kept)
                bar.update(len(pictures))
            index[split] = {"counts": counts, "digest": digest.hexdigest()}
    if faults:
        raise unreadable(faults)
    if repeats := total - sum(sum(split["counts"].values()) for split in index.values()):
        log.warning("%d image(s) repeat another of their class exactly, and are kept once", repeats)
    return index
