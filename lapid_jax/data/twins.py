"""Finds pictures that stand in two places, by their pixels."""

import hashlib

import numpy as np

from lapid_jax.data.archives import File
from lapid_jax.data.images import Picture


class Twins:
    """Remembers where each picture was first seen."""

    def __init__(self) -> None:
        self._first: dict[bytes, tuple[str, str, str]] = {}
        self.clashes: dict[bytes, str] = {}
        """For each picture that has two labels, its two places."""
        self.across_splits: list[str] = []

    def add(self, pixels: np.ndarray, picture: Picture, label: str, split: str = "") -> bytes:
        """Notes a picture, and gives the digest of its pixels."""
        key, name = (
            hashlib.sha256(pixels.data).digest(),
            str(picture) if isinstance(picture, File) else "an image",
        )
        first_name, first_label, first_split = self._first.setdefault(key, (name, label, split))
        if first_label != label:
            self.clashes[key] = f"{first_name} ({first_label}) is {name} ({label})"
            if first_split != split:
                self.across_splits.append(self.clashes[key])
        return key
