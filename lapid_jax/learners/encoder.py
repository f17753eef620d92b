"""A pretrained network as a fixed function from pixels to groups of features, which are cached."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax import backend
from lapid_jax.data import augmentation, feature_cache
from lapid_jax.data.images import ImageShape
from lapid_jax.errors import UserError
from lapid_jax.models import BACKBONES, pretrained
from lapid_jax.settings import Change, Group, setting
from lapid_jax.weights import Weights

SHAPE = ImageShape(pretrained.IMAGE_SIZE, 3)
# Raise it when the features of an image change, so that cached ones are not used.
_VERSION = 1
_WARP = 0.4


@dataclass(frozen=True)
class Features(Group, section="model"):
    """Which features of which pretrained network."""

    name: str = setting("facebook/dinov2-small", "Pretrained weights, by their Hugging Face name or folder")
    readouts: tuple[str, ...] = setting(
        ("6max", "7x4", "8max", "8std", "9max", "9x4", "10std", "11cls", "11x4", "12cls"),
        "Groups of features: 9x4 is block 9, averaged on a 4×4 grid",
    )
    copies: int = setting(3, "Warped copies of each support image", Change.EVALUATION, low=0, high=15)


@jax.jit
def _warped(pixels: jax.Array, seed: jax.Array) -> jax.Array:
    return jnp.round(augmentation.warp(jax.random.key(seed), pixels[None], _WARP)[0]).astype(jnp.uint8)


class Encoder:
    """An image's features depend on its pixels alone, and are the same from the cache as from the network."""

    def __init__(self, model: pretrained.Pretrained, readouts: Sequence[str]) -> None:
        if not readouts:
            raise UserError("pretrained features need model.readouts")
        # Matrix products pay only where there is a gradient to take.
        network = BACKBONES[model.backbone](readouts=tuple(readouts), convolution="lax")
        self.groups: dict[str, int] = network.groups(SHAPE.size)
        self.identity = ascii((_VERSION, model.revision, list(self.groups))).encode()
        self._weights = functools.cache(functools.partial(jax.device_put, model.weights))

        @jax.jit
        @jax.default_matmul_precision("float32")  # So that an accelerator gives the CPU's answers.
        def encode(weights: Weights, images: jax.Array) -> jax.Array:
            scaled = (images.astype(float) / 255 - np.array(pretrained.MEAN)) / np.array(pretrained.STD)
            variables = {"params": weights["backbone"], "stats": weights["stats"]}
            return jnp.asarray(network.apply(variables, network.prepare(scaled)), jnp.float16)

        self._encode = encode

    def __call__(self, images: np.ndarray, copies: int = 0) -> np.ndarray:
        """`(images, 1 + copies, features)` in float16: of each image, then of warped copies of it."""
        digests = [hashlib.sha256(image.tobytes()).digest() for image in images]
        keys = [
            hashlib.sha256(self.identity + digest + bytes([copy])).digest()
            for digest in digests
            for copy in range(1 + copies)
        ]
        rows = feature_cache.recall(keys)
        missing = {key: divmod(place, 1 + copies) for place, key in enumerate(keys) if key not in rows}

        def view(image: int, copy: int) -> np.ndarray | jax.Array:
            seed = np.frombuffer(digests[image], np.uint32)[copy % 8] ^ np.uint32(copy)
            return _warped(images[image], seed) if copy else images[image]

        if missing:
            encoded = self._in_batches(np.stack([view(*place) for place in missing.values()]))
            feature_cache.remember(new := dict(zip(missing, map(bytes, encoded), strict=True)))
            rows |= new
        joined = np.frombuffer(b"".join(rows[key] for key in keys), np.float16)
        return joined.reshape(len(images), 1 + copies, sum(self.groups.values()))

    def _in_batches(self, images: np.ndarray) -> np.ndarray:
        # Always the same shape, so that it compiles once and no result depends on how many came with it.
        size = 16 if backend.current().batches_image_tasks else 1
        padded = np.pad(images, [(0, -len(images) % size), (0, 0), (0, 0), (0, 0)])
        # A CPU is faster with an image on each core than with all its cores on one.
        turns = zip(np.split(padded, len(padded) // size), itertools.cycle(jax.local_devices()))
        batches = [self._encode(self._weights(device), batch) for batch, device in turns]
        return np.concatenate(batches)[: len(images)]
