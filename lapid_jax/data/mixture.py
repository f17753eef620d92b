"""Several sources' splits as one, in which each class remembers its source."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from lapid_jax.data.classes import SPLITS
from lapid_jax.data.store import Split
from lapid_jax.files import cache_folder, replacing


def _joined(parts: Sequence[np.ndarray], digest: str) -> np.ndarray:
    """In a cached file, since together they may not fit in memory."""
    shape = (sum(map(len, parts)), *parts[0].shape[1:])
    path = cache_folder() / "mixtures" / f"{digest}.u8"
    if not path.exists() or path.stat().st_size != np.prod(shape):
        with replacing(path) as draft, draft.open("wb") as file:
            for part in parts:
                part.tofile(file)
    return np.memmap(path, np.uint8, "r", shape=shape)


def mixed(opened: Mapping[str, Mapping[str, Split]], weights: Mapping[str, float]) -> dict[str, Split]:
    """`opened` holds the splits of each source, and `weights` how often each is drawn."""
    mixture = {}
    for name in SPLITS:
        parts = [splits[name] for splits in opened.values()]
        identity = [(part.digest, part.images.shape) for part in parts]
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()
        images = (
            _joined([part.images for part in parts], digest)
            if any(p.names for p in parts)
            else parts[0].images
        )
        firsts = np.cumsum([0, *(len(part.images) for part in parts[:-1])], dtype=np.int32)
        mixture[name] = Split(
            images,
            [label for part in parts for label in part.names],
            np.concatenate([first + part.starts for first, part in zip(firsts, parts, strict=True)]),
            np.concatenate([part.counts for part in parts]),
            digest,
            images,
            other_images=any(part.other_images for part in parts),
            origins=tuple(source for source, splits in opened.items() for _ in splits[name].names),
            weights=weights,
        )
    return mixture
