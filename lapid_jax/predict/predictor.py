"""Adapts once to a support set, then classifies any number of images."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image
from tqdm import tqdm

from lapid_jax.data.archives import File, Member
from lapid_jax.data.classes import by_class
from lapid_jax.data.images import (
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
from lapid_jax.predict import fitting, saving
from lapid_jax.predict.assessment import Assessment
from lapid_jax.predict.fitting import Learned
from lapid_jax.predict.models import DEFAULT_WEIGHTS, Model, model_of, shipped_model
from lapid_jax.predict.support import examples_of
from lapid_jax.training import load_trained, runtime

MAX_SUPPORT_IMAGES = 100_000
# On CPU, each takes a copy of the pretrained weights, and an image at a time.
_CORES = 8

Source = str | os.PathLike[str]
Images = str | Picture | Iterable[str | Picture]
Support = Source | Sequence[Source] | Mapping[str, Images]


class Prediction(NamedTuple):
    """The likeliest class of one image."""

    path: Path | None
    """None for an array."""
    label: str
    probability: float


class Details(NamedTuple):
    """A `Prediction`, and more."""

    path: Path | None
    label: str
    probability: float
    runner_up: str
    runner_up_probability: float
    match: float
    """About 1 for the examples themselves, and less for an image like none of them."""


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


class _Batch(NamedTuple):
    pictures: list[Picture]
    pixels: np.ndarray
    faults: dict[int, str]


def _batches(model: Model, levels: Levels, pictures: Iterator[Picture]) -> Iterator[_Batch]:
    """The pictures, decoded. The next are read while these are worked on."""

    def read(batch: list[Picture]) -> _Batch:
        return _Batch(batch, *read_images(batch, model.shape, levels))

    with ThreadPoolExecutor(1) as reader:
        pending: list[Future[_Batch]] = []
        while batch := list(itertools.islice(pictures, fitting.batch_size(model))):
            pending.append(reader.submit(read, batch))
            if len(pending) > 1:
                yield pending.pop(0).result()
        yield from (future.result() for future in pending)


@dataclasses.dataclass(frozen=True)
class Predictor:
    """What `learn` and `load` return. Images are files, folders or arrays, singly or in any iterable."""

    classes: list[str]
    levels: Levels
    """Black and white in the support set, for images of over 8 bits."""
    assessment: Assessment | None
    """What to expect of it. None if most classes have only one example."""
    _learned: Learned

    def _judged(
        self, images: Images, on_error: Callable[[str], None] | None
    ) -> Iterator[tuple[Picture, np.ndarray, float]]:
        model = self._learned.model
        for pictures, pixels, faults in _batches(model, self.levels, _pictures(images)):
            probabilities, matches = self._learned.probabilities(model.encode(pixels, 0))
            for index, picture in enumerate(pictures):
                if index not in faults:
                    yield picture, probabilities[index], float(matches[index])
                elif on_error:
                    on_error(faults[index])
                else:
                    raise unreadable([faults[index]])

    def probabilities(self, images: Images) -> np.ndarray:
        """A row for each image, and a column for each of `classes`."""
        faults: list[str] = []
        rows = [row for _, row, _ in self._judged(images, faults.append)]
        if faults:
            raise unreadable(faults)
        return np.reshape(rows, (-1, len(self.classes)))

    def details(self, images: Images, on_error: Callable[[str], None] | None = None) -> Iterator[Details]:
        """`classify`, with each image's runner-up and match."""
        for picture, row, match in self._judged(images, on_error):
            first, second = np.argsort(-row, kind="stable")[:2]
            path = picture if isinstance(picture, Path) else None
            yield Details(
                path, self.classes[first], float(row[first]), self.classes[second], float(row[second]), match
            )

    def classify(self, images: Images, on_error: Callable[[str], None] | None = None) -> Iterator[Prediction]:
        """Predictions in order, in flat memory. An unreadable image raises, unless `on_error` takes the message."""
        return (Prediction(*found[:3]) for found in self.details(images, on_error))

    def save(self, path: Source) -> None:
        """Writes a `.safetensors` file for `load`. It replaces no file."""
        saving.save(Path(path), saving.Saved(self.classes, self.levels, self.assessment, self._learned))


def load(path: Source, *, weights: str | Path | None = None) -> Predictor:
    """Reads what `Predictor.save` wrote. It needs no examples, and runs no code from the file.

    Args:
        path: The file.
        weights: A folder with its pretrained weights, in place of those on Hugging Face.
    """
    runtime.start(_CORES)
    return Predictor(*saving.load(Path(path), str(weights) if weights else None))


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
        run: A run folder or an exported file: a classifier's, or a rule's for pretrained features.
        weights: The Hugging Face name or the folder of pretrained weights.
        class_depth: How deep the class folders lie, where their names do not tell.

    Returns:
        A `Predictor` for those classes.
    """
    runtime.start(_CORES)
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
    names, levels = list(classes), levels_of(pictures)
    labels = np.repeat(np.arange(len(names)), [len(members) for members in classes.values()])
    if run is None:
        model = shipped_model(str(weights or DEFAULT_WEIGHTS), len(names))
    else:
        model = model_of(load_trained(run), len(names), str(weights) if weights else None)
    rows, digests = _encoded(model, levels, pictures, [names[label] for label in labels])
    examples = [
        str(picture) if isinstance(picture, File) else f"image {place} of {name}"
        for name, members in classes.items()
        for place, picture in enumerate(members)
    ]
    learned, assessment = fitting.fit(model, rows, labels, digests, names, examples)
    return Predictor(names, levels, assessment, learned)


def _encoded(
    model: Model, levels: Levels, pictures: Sequence[Picture], labels: Sequence[str]
) -> tuple[jax.Array, list[bytes]]:
    """The examples' rows, and the digests of their pixels."""
    twins, digests, faults, rows = Twins(), list[bytes](), list[str](), np.empty(0)
    with tqdm(total=len(pictures), desc="examples", unit="image", leave=False, disable=None) as bar:
        for batch in _batches(model, levels, iter(pictures)):
            first, encoded = len(digests), model.encode(batch.pixels, len(pictures))
            rows = rows if first else np.empty((len(pictures), *encoded.shape[1:]), encoded.dtype)
            rows[first : first + len(encoded)] = encoded
            digests += map(twins.add, batch.pixels, batch.pictures, labels[first : first + len(encoded)])
            faults += batch.faults.values()
            bar.update(len(encoded))
    if faults:
        raise unreadable(faults)
    if twins.clashes:
        raise UserError(f"the same picture has two labels: {some(twins.clashes.values())}; keep one")
    return jax.device_put(rows), digests
