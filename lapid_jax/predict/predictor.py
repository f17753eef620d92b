"""Adapts once to a support set, then classifies any number of images."""

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from lapid_jax.config import override
from lapid_jax.data.classes import image_files, own_classes
from lapid_jax.data.images import ImageShape, Picture, as_picture, read_images, unreadable
from lapid_jax.data.tree import Tree
from lapid_jax.errors import UserError, some
from lapid_jax.learners.classifier import Classifier
from lapid_jax.learners.views import Views
from lapid_jax.models import pretrained
from lapid_jax.predict.frozen import Recipe, fit_head
from lapid_jax.training import runtime
from lapid_jax.training.trained import load_trained

DEFAULT_WEIGHTS = "facebook/dinov2-small"
MAX_SUPPORT_IMAGES = 100_000
MAX_ADAPTATION_BYTES = 16 * 10**9

Support = str | os.PathLike[str] | Mapping[str, Sequence[Picture]]
Images = Picture | Iterable[Picture]


class Prediction(NamedTuple):
    """The likeliest class of one image."""

    path: Path | None
    """None for an array."""
    label: str
    probability: float


def _pictures(images: Images) -> Iterator[Picture]:
    shape: tuple[int, ...] = getattr(images, "shape", ())
    single = (
        isinstance(images, str | os.PathLike | bytes | Image.Image)
        or len(shape) == 2
        or (len(shape) == 3 and shape[2] <= 4)
    )
    for item in [images] if single else images:  # type: ignore[union-attr]
        picture = as_picture(item)
        yield from image_files(picture) if isinstance(picture, Path) else [picture]


def _in_batches(
    function: Callable[[np.ndarray], jax.Array], shape: ImageShape, pictures: Iterator[Picture]
) -> Iterator[tuple[Picture, np.ndarray | str]]:
    """Each picture with its row of `function`, or with what is wrong with it."""
    # Always the same shape, so that it compiles once and an image's result cannot depend on how many came with it.
    size = int(np.clip(2**18 // shape.size**2, 4, 64))
    pending: Iterable[Any] = ()
    while batch := list(itertools.islice(pictures, size)):
        pixels, faults = read_images(batch, shape)
        # Dispatched before the last batch is collected, so that decoding overlaps the device's work.
        result = function(np.pad(pixels, [(0, size - len(batch)), (0, 0), (0, 0), (0, 0)]))
        yield from pending
        pending = _rows(batch, result, faults)
    yield from pending


def _rows(batch: list[Picture], result: jax.Array, faults: dict[int, str]) -> Iterator[tuple[Picture, Any]]:
    for index, (picture, row) in enumerate(zip(batch, np.asarray(result), strict=False)):
        yield picture, faults.get(index, row)


def _all_rows(results: Iterable[tuple[Picture, np.ndarray | str]]) -> np.ndarray:
    rows = [row for _, row in results]
    if faults := [row for row in rows if isinstance(row, str)]:
        raise unreadable(faults)
    return np.array(rows)


@dataclasses.dataclass(frozen=True)
class Predictor:
    """What `learn` returns. Images are files, folders or arrays, singly or in any iterable."""

    classes: list[str]
    _shape: ImageShape
    _probabilities: Callable[[np.ndarray], jax.Array]

    def probabilities(self, images: Images) -> np.ndarray:
        """A row for each image, and a column for each of `classes`."""
        return _all_rows(_in_batches(self._probabilities, self._shape, _pictures(images))).reshape(
            -1, len(self.classes)
        )

    def classify(self, images: Images, on_error: Callable[[str], None] | None = None) -> Iterator[Prediction]:
        """Predictions in order, in flat memory. An unreadable image raises, unless `on_error` takes the message."""
        for picture, row in _in_batches(self._probabilities, self._shape, _pictures(images)):
            if not isinstance(row, str):
                yield Prediction(
                    picture if isinstance(picture, Path) else None,
                    self.classes[row.argmax()],
                    float(row.max()),
                )
            elif on_error:
                on_error(row)
            else:
                raise unreadable([row])


def learn(support: Support, run: str | Path | None = None, *, weights: str | Path | None = None) -> Predictor:
    """Adapts a model to a few examples of each class.

    Args:
        support: A folder or archive of class folders, or a dict from class name to files or arrays.
        run: A run folder or an exported file.
        weights: With no run, the Hugging Face name or the folder of pretrained weights.

    Returns:
        A `Predictor` for those classes.
    """
    if run is not None and weights is not None:
        raise UserError("give a run or pretrained weights, not both")
    runtime.start()
    if isinstance(support, Mapping):
        return _learn({str(name): list(_pictures(images)) for name, images in support.items()}, run, weights)
    with support_classes(support) as classes:
        return _learn(classes, run, weights)


@contextlib.contextmanager
def support_classes(support: str | os.PathLike[str]) -> Iterator[Mapping[str, Sequence[Picture]]]:
    """The classes of a folder, or of an archive, whose files last as long as the context."""
    if not isinstance(support, str | os.PathLike):
        raise UserError(
            "the support must be one folder of class folders, or a dict from class name to images"
        )
    tree = Tree.scan(Path(support))
    with tempfile.TemporaryDirectory() as scratch, tree.named_as_given():
        yield own_classes(tree, Path(scratch))[0]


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
    labels = np.repeat(np.arange(len(classes)), [len(members) for members in classes.values()])
    fit = _fit_pretrained if run is None else _fit_run
    return Predictor(
        list(classes), *fit(str(run or weights or DEFAULT_WEIGHTS), pictures, labels, len(classes))
    )


def _exact(function: Callable[..., Any]) -> Any:
    """Jitted in full float32, so that an accelerator gives the CPU's answers."""
    return jax.jit(jax.default_matmul_precision("float32")(function))


def pretrained_features(source: str) -> tuple[ImageShape, Callable[[np.ndarray], jax.Array]]:
    """The input shape of pretrained weights, and the function from a batch of such images to features."""
    model = pretrained.load_pretrained(source)
    settings = {
        "data.image_size": pretrained.IMAGE_SIZE,
        "data.mean": pretrained.MEAN,
        "data.std": pretrained.STD,
    }
    classifier = Classifier.from_config(override({"model.name": model.backbone}, settings))
    encode = _exact(
        lambda w, images: classifier.encode(w["backbone"], classifier.prepare(images), w["stats"])[0]
    )
    return classifier.shape, functools.partial(encode, jax.device_put(model.weights))


def _fit_pretrained(
    source: str, pictures: list[Picture], labels: np.ndarray, ways: int
) -> tuple[ImageShape, Any]:
    shape, encode = pretrained_features(source)
    features = _all_rows(_in_batches(encode, shape, iter(pictures)))
    head = _exact(lambda f, y: fit_head(f, y, ways, Recipe()))(features, labels)
    score = _exact(lambda head, features: jax.nn.softmax(head.logits(features)))
    return shape, lambda images: score(head, encode(images))


def _fit_run(source: str, pictures: list[Picture], labels: np.ndarray, ways: int) -> tuple[ImageShape, Any]:
    trained = load_trained(source)
    config = override(trained.config)
    if not trained.record["seen"]["train"]:
        raise UserError(f"{source} is a {config.problem} run, and does not classify images")
    as_trained = Classifier.from_config(config)
    model = trained.models(jax.eval_shape(lambda: as_trained.init(jax.random.key(0), config.episode.ways)))[0]
    # Queries never share statistics. A head that does not start at the class means gives way to one that does:
    # a learned one has fixed labels, and the steps from zero are sized for the class count of training.
    new_head = not as_trained.head.starts_fitted
    changes = {
        "rule.noise": 0,
        "model.norm": "support" if config.model.norm == "batch" else config.model.norm,
        "model.head": "cosine" if new_head else config.model.head,
    }
    classifier = Classifier.from_config(override(config, changes))
    if new_head:
        model["head"] = classifier.head.init(jax.random.key(0), 0, ways)
    views = Views.read(config)
    most = MAX_ADAPTATION_BYTES // (
        views.number * classifier.shape.size**2 * classifier.backbone.bytes_per_pixel
    )
    if len(pictures) > most:
        raise UserError(
            f"this model adapts to at most {most:,} support images, and was given {len(pictures):,}"
        )
    pixels, faults = read_images(pictures, classifier.shape)
    if faults:
        raise unreadable(list(faults.values()))
    model = jax.device_put(model)
    fitted = _exact(lambda w, x, y: classifier.fit(w, views.of(x), views.labels(y), ways)[0])(
        model, pixels, labels
    )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fitted)):
        raise UserError(f"{source} diverged while adapting to this support set")

    def probabilities(model: Any, fitted: Any, images: jax.Array) -> jax.Array:
        features = classifier.features(fitted, classifier.prepare(views.of(images)))
        return jax.nn.softmax(views.merge(classifier.logits(model, fitted.params, features)))

    return classifier.shape, functools.partial(_exact(probabilities), model, fitted)
