"""Adapts once to a support set, then classifies any number of images."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

from lapid_jax.data.archives import Member
from lapid_jax.data.classes import by_class
from lapid_jax.data.images import (
    ImageShape,
    Picture,
    as_picture,
    image_files,
    levels_of,
    read_images,
    unreadable,
)
from lapid_jax.data.levels import Levels
from lapid_jax.data.twins import Twins
from lapid_jax.errors import UserError, some
from lapid_jax.predict import fitting
from lapid_jax.predict.fitting import OnImages
from lapid_jax.predict.support import examples_of
from lapid_jax.training import runtime

DEFAULT_WEIGHTS = "facebook/dinov2-small"
MAX_SUPPORT_IMAGES = 100_000

Source = str | os.PathLike[str]
Images = str | Picture | Iterable[str | Picture]
Support = Source | Sequence[Source] | Mapping[str, Images]


class Prediction(NamedTuple):
    """The likeliest class of one image."""

    path: Path | None
    """None for an array."""
    label: str
    probability: float


def _pictures(images: Images) -> Iterator[Picture]:
    shape: tuple[int, ...] = getattr(images, "shape", ())
    single = (
        isinstance(images, str | os.PathLike | bytes | Image.Image | Member)
        or len(shape) == 2
        or (len(shape) == 3 and shape[2] <= 4)
    )
    for item in [images] if single else images:  # type: ignore[union-attr]
        picture = as_picture(item)
        yield from image_files(picture) if isinstance(picture, Path) else [picture]


class _Row(NamedTuple):
    picture: Picture
    pixels: np.ndarray
    result: np.ndarray
    fault: str


def _in_batches(
    function: OnImages, shape: ImageShape, levels: Levels, pictures: Iterator[Picture]
) -> Iterator[_Row]:
    """Each picture with its row of `function`, or with what is wrong with it."""
    # Always the same shape, so that it compiles once and an image's result cannot depend on how many came with it.
    size = int(np.clip(2**18 // shape.size**2, 4, 64))

    def rows(
        batch: list[Picture], pixels: np.ndarray, result: jax.Array | np.ndarray, faults: dict[int, str]
    ) -> Iterator[_Row]:
        collected = np.asarray(result)
        for index, picture in enumerate(batch):
            yield _Row(picture, pixels[index], collected[index], faults.get(index, ""))

    pending: Iterable[_Row] = ()
    while batch := list(itertools.islice(pictures, size)):
        pixels, faults = read_images(batch, shape, levels)
        # Dispatched before the last batch is collected, so that decoding overlaps the device's work.
        result = function(np.pad(pixels, [(0, size - len(batch)), (0, 0), (0, 0), (0, 0)]))
        yield from pending
        pending = rows(batch, pixels, result, faults)
    yield from pending


def _results(rows: Iterable[_Row]) -> np.ndarray:
    kept = [(row.result, row.fault) for row in rows]
    if faults := [fault for _, fault in kept if fault]:
        raise unreadable(faults)
    return np.array([result for result, _ in kept])


@dataclasses.dataclass(frozen=True)
class Predictor:
    """What `learn` returns. Images are files, folders or arrays, singly or in any iterable."""

    classes: list[str]
    levels: Levels
    """Black and white in the support set, for images of over 8 bits."""
    _shape: ImageShape
    _probabilities: OnImages

    def _rows(self, images: Images) -> Iterator[_Row]:
        return _in_batches(self._probabilities, self._shape, self.levels, _pictures(images))

    def probabilities(self, images: Images) -> np.ndarray:
        """A row for each image, and a column for each of `classes`."""
        return _results(self._rows(images)).reshape(-1, len(self.classes))

    def classify(self, images: Images, on_error: Callable[[str], None] | None = None) -> Iterator[Prediction]:
        """Predictions in order, in flat memory. An unreadable image raises, unless `on_error` takes the message."""
        for picture, _, result, fault in self._rows(images):
            if not fault:
                path = picture if isinstance(picture, Path) else None
                yield Prediction(path, self.classes[result.argmax()], float(result.max()))
            elif on_error:
                on_error(fault)
            else:
                raise unreadable([fault])


def learn(
    support: Support,
    run: str | Path | None = None,
    *,
    weights: str | Path | None = None,
    class_depth: int = 0,
) -> Predictor:
    """Adapts a model to a few examples of each class.

    Args:
        support: A folder or archive of class folders, a CSV of files and labels, a list of those, or a dict from
            class name to files or arrays.
        run: A run folder or an exported file.
        weights: With no run, the Hugging Face name or the folder of pretrained weights.
        class_depth: How deep the class folders lie, where their names do not tell.

    Returns:
        A `Predictor` for those classes.
    """
    if run is not None and weights is not None:
        raise UserError("give a run or pretrained weights, not both")
    runtime.start()
    if isinstance(support, Mapping):
        return _learn({str(name): list(_pictures(images)) for name, images in support.items()}, run, weights)
    sources = [support] if isinstance(support, str | os.PathLike) else list(support)
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        raise UserError(
            "the support must be folders of class folders, lists, or a dict from class name to images"
        )
    with examples_of(sources, class_depth) as examples:
        return _learn(by_class(examples), run, weights)


def _learn(
    classes: Mapping[str, Sequence[Picture]], run: str | Path | None, weights: str | Path | None
) -> Predictor:
    if len(classes) < 2:
        raise UserError(f"the support set needs at least two classes, and has {some(classes) or 'none'}")
    if empty := [name for name, pictures in classes.items() if not pictures]:
        raise UserError(f"class(es) with no images: {some(empty)}")
    pictures = [picture for members in classes.values() for picture in members]
    if len(pictures) > MAX_SUPPORT_IMAGES:
        raise UserError(
            f"the support set has {len(pictures):,} images, over the limit of {MAX_SUPPORT_IMAGES:,}"
        )
    names, twins, levels = list(classes), Twins(), levels_of(pictures)
    labels = np.repeat(np.arange(len(names)), [len(members) for members in classes.values()])
    prepare = fitting.of_pretrained if run is None else fitting.of_run
    model = prepare(str(run or weights or DEFAULT_WEIGHTS), labels, len(names))

    def noted(row: _Row, label: np.integer) -> _Row:
        twins.add(row.pixels, row.picture, names[label])
        return row

    encoded = _results(map(noted, _in_batches(model.encode, model.shape, levels, iter(pictures)), labels))
    if twins.clashes:
        raise UserError(f"the same picture has two labels: {some(twins.clashes.values())}; keep one")
    return Predictor(names, levels, model.shape, model.fit(encoded))
