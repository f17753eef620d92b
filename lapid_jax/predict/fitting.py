"""The two kinds of model that `predict` fits to a support set: pretrained weights, and a run."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from lapid_jax import memory
from lapid_jax.config import override
from lapid_jax.data.images import ImageShape
from lapid_jax.errors import UserError
from lapid_jax.learners.classifier import Classifier, Fitted
from lapid_jax.learners.views import Views
from lapid_jax.models import pretrained
from lapid_jax.predict.frozen import Recipe, fit_head
from lapid_jax.training.trained import load_trained
from lapid_jax.weights import PyTree, Weights

OnImages = Callable[[np.ndarray], jax.Array | np.ndarray]
"""From a batch of uint8 images to a row for each."""


class Model(NamedTuple):
    """What is ready to meet a support set."""

    shape: ImageShape
    encode: OnImages
    """What it keeps of each support image."""
    fit: Callable[[np.ndarray], OnImages]
    """From those rows to the function that gives probabilities."""


def _exact(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Jitted in full float32, so that an accelerator gives the CPU's answers."""
    return jax.jit(jax.default_matmul_precision("float32")(function))


def pretrained_features(source: str) -> tuple[ImageShape, OnImages]:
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


def of_pretrained(source: str, labels: np.ndarray, ways: int) -> Model:
    """A head on fixed features."""
    shape, encode = pretrained_features(source)

    def fit(features: np.ndarray) -> OnImages:
        head = _exact(lambda f, y: fit_head(f, y, ways, Recipe()))(features, labels)
        score = _exact(lambda head, features: jax.nn.softmax(head.logits(features)))
        return lambda images: score(head, encode(images))

    return Model(shape, encode, fit)


def of_run(source: str, labels: np.ndarray, ways: int) -> Model:
    """A run's weights, adapted by its rule."""
    trained = load_trained(source)
    config = override(trained.config)
    if not trained.record["seen"]["train"]:
        raise UserError(f"{source} is a {config.problem} run, and does not classify images")
    as_trained = Classifier.from_config(config)
    model = trained.models(jax.eval_shape(lambda: as_trained.init(jax.random.key(0), config.episode.ways)))[0]
    # Queries never share statistics. A head that suits only the tasks of its training gives way to the class means:
    # a learned one has fixed labels, and plain steps from zero are sized for one class count.
    new_head = not (as_trained.head.starts_fitted or as_trained.head.loss or as_trained.masks)
    # The generator met tasks of few classes as padded ones.
    padded = max(ways, config.train.get("ways") or config.episode.ways) if as_trained.masks else ways
    changes = {
        "rule.noise": 0,
        "model.norm": "support" if config.model.norm == "batch" else config.model.norm,
        "model.head": "cosine" if new_head else config.model.head,
    }
    classifier = Classifier.from_config(override(config, changes))
    if new_head:
        model["head"] = classifier.head.init(jax.random.key(0), 0, ways)
    views = Views.read(config)
    size, channels = classifier.shape
    adapt = _exact(lambda w, x, y: classifier.fit(w, views.of(x), views.labels(y), padded)[0])
    like = jax.ShapeDtypeStruct((len(labels), size, size, channels), np.uint8)
    needed = classifier.least_bytes(len(labels) * views.number)
    if needed <= memory.device_bytes(sharing=1):
        adapt = adapt.lower(model, like, labels).compile()  # type: ignore[attr-defined]
        needed = memory.planned_bytes(adapt)
    if needed > memory.device_bytes(sharing=1):
        remedy = "give fewer, or use pretrained weights, which take them a few at a time"
        raise memory.too_large(f"adapting to {len(labels):,} examples", needed, remedy, sharing=1)
    model = jax.device_put(model)

    def probabilities(model: Weights, fitted: Fitted, images: jax.Array) -> jax.Array:
        features = classifier.features(fitted, classifier.prepare(views.of(images)))
        return jax.nn.softmax(views.merge(classifier.logits(model, fitted.params, features))[:, :ways])

    def fit(pixels: np.ndarray) -> OnImages:
        fitted = adapt(model, pixels, labels)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fitted)):
            raise UserError(f"{source} diverged while adapting to this support set")
        return functools.partial(_exact(probabilities), model, fitted)

    return Model(classifier.shape, np.asarray, fit)
