"""The two kinds of model that `predict` fits to a support set: a rule on pretrained features, or a classifier."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lapid_jax import memory
from lapid_jax.config import override
from lapid_jax.data.images import ImageShape
from lapid_jax.errors import UserError
from lapid_jax.learners.adaptation import Adaptation
from lapid_jax.learners.classifier import Classifier, Fitted
from lapid_jax.learners.encoder import SHAPE, Encoder, Features
from lapid_jax.learners.probe import Probe
from lapid_jax.learners.views import Views
from lapid_jax.models.heads import unit
from lapid_jax.models.pretrained import Pretrained, load_pretrained
from lapid_jax.training.trained import Trained, load_trained
from lapid_jax.weights import PyTree, Weights

DEFAULT_WEIGHTS = Features.name
SHIPPED = Path(__file__).with_name("rules")
# Warped copies help little once there are many examples, and each costs a pass through the network.
_MOST_COPIES = 1200
_DAMPINGS = (1.0, 0.5, 0.25, 0.1, 0.02)


class Model(NamedTuple):
    """What is ready to meet a support set of a known number of classes. A label may be `UNUSED`."""

    trained: Trained
    pretrained: Pretrained | None
    shape: ImageShape
    encode: Callable[[np.ndarray, int], np.ndarray]
    """`encode(pixels, examples)`: what it keeps of each image, among that many examples or, with 0, as a query."""
    fit: Callable[[np.ndarray | jax.Array, np.ndarray], PyTree]
    """From those rows and their labels to a classifier's arrays."""
    outline: Callable[[], PyTree]
    """The shapes of those arrays."""
    score: Callable[[PyTree, np.ndarray], tuple[jax.Array, jax.Array]]
    """From them and rows to logits, and to how well each row matches its likeliest class."""
    miscalibration: float
    """How far the logarithm of its logits' scale is expected to be off."""


def _exact(function: Callable[..., PyTree]) -> jax.stages.Wrapped:
    """Jitted in full float32, so that an accelerator gives the CPU's answers."""
    return jax.jit(jax.default_matmul_precision("float32")(function))


def _diverged() -> UserError:
    return UserError("the model diverged while adapting to this support set")


def _of_features(trained: Trained, pretrained: Pretrained, ways: int) -> Model:
    config = override(trained.config)
    settings = Features.read(config)
    encoder = Encoder(pretrained, settings.readouts)
    probe = Probe(encoder.groups, Adaptation.from_config(config))
    weights = trained.models(jax.eval_shape(probe.init, jax.random.key(0)))[0]
    descend = _exact(lambda weights, rows, labels, damping: probe.fit(weights, rows, labels, ways, damping))

    def encode(pixels: np.ndarray, examples: int) -> np.ndarray:
        return encoder(pixels, min(settings.copies, _MOST_COPIES // examples) if examples else 0)

    def fit(rows: np.ndarray | jax.Array, labels: np.ndarray) -> PyTree:
        # A learned rule has no guarantee on a task unlike its training, so steps that overshoot are shortened.
        for damping in _DAMPINGS:
            fitted, losses = descend(weights, rows, labels, damping)
            if losses[-1] <= losses.min() + 0.05 * losses[0]:
                return fitted
        raise _diverged()

    def outline() -> PyTree:
        rows = jnp.zeros((2, 1, sum(encoder.groups.values())))
        return jax.eval_shape(descend, weights, rows, np.arange(2), 1.0)[0]

    def score(fitted: PyTree, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = probe.scores(fitted, rows[:, 0])
        return fitted.sharpness * scores, scores.max(1) / (1 - 1 / ways)

    return Model(trained, pretrained, SHAPE, encode, fit, outline, _exact(score), miscalibration=0.25)


class _Adapted(NamedTuple):
    fitted: Fitted
    centre: jax.Array
    directions: jax.Array
    """From the centre of the support set's features to each class's mean."""


def _of_classifier(trained: Trained, ways: int) -> Model:
    config = override(trained.config)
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
    classifier, views = Classifier.from_config(override(config, changes)), Views.read(config)
    if new_head:
        model["head"] = classifier.head.init(jax.random.key(0), 0, ways)
    model, (size, channels) = jax.device_put(model), classifier.shape

    def adapt(model: Weights, images: jax.Array, labels: jax.Array) -> _Adapted:
        fitted = classifier.fit(model, views.of(images), views.labels(labels), padded)[0]
        one_hot = jax.nn.one_hot(labels, ways)
        means = (one_hot / one_hot.sum(0)).T @ classifier.features(fitted, classifier.prepare(images))
        return _Adapted(fitted, means.mean(0), unit(means - means.mean(0), 1))

    def traced(count: int) -> jax.stages.Traced:
        return _exact(adapt).trace(
            model, jax.ShapeDtypeStruct((count, size, size, channels), np.uint8), np.zeros(count, np.int32)
        )

    @functools.cache
    def compiled(count: int) -> jax.stages.Compiled:
        needed = classifier.least_bytes(count * views.number)
        if needed <= memory.device_bytes(sharing=1):
            needed = memory.planned_bytes(program := traced(count).lower().compile())
        if needed > memory.device_bytes(sharing=1):
            remedy = "give fewer, or use pretrained weights, which take them a few at a time"
            raise memory.too_large(f"adapting to {count:,} examples", needed, remedy, sharing=1)
        return program

    def encode(pixels: np.ndarray, examples: int) -> np.ndarray:
        if examples:  # Too many are refused before they are read.
            compiled(examples)
        return pixels

    def fit(pixels: np.ndarray | jax.Array, labels: np.ndarray) -> _Adapted:
        adapted = compiled(len(labels))(model, pixels, labels.astype(np.int32))
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(adapted)):
            raise _diverged()
        return adapted

    def score(model: Weights, adapted: _Adapted, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        features = classifier.features(adapted.fitted, classifier.prepare(views.of(images)))
        logits = views.merge(classifier.logits(model, adapted.fitted.params, features))[:, :ways]
        directions = unit(features[: len(images)] - adapted.centre, 1)
        return logits, jnp.sum(directions * adapted.directions[logits.argmax(1)], 1)

    scorer = functools.partial(_exact(score), model)
    return Model(trained, None, classifier.shape, encode, fit, lambda: traced(2).out_info, scorer, 0.7)


def model_of(trained: Trained, ways: int, weights: str | None = None, revision: str | None = None) -> Model:
    """That run's. `weights` says where the pretrained network of a rule is, if not where it was in training."""
    if trained.config.problem == "features":
        return _of_features(trained, load_pretrained(weights or trained.config.model.name, revision), ways)
    if not trained.record["seen"]["train"]:
        raise UserError(f"this is a {trained.config.problem} run, and does not classify images")
    if weights:
        raise UserError("this run has a network of its own: give a run or pretrained weights, not both")
    return _of_classifier(trained, ways)


def shipped_model(weights: str, ways: int) -> Model:
    """Pretrained weights with the rule that the package has for their kind."""
    pretrained = load_pretrained(weights)
    kind = "resnet" if pretrained.backbone.startswith("resnet") else pretrained.backbone
    return _of_features(load_trained(SHIPPED / f"{kind}.safetensors"), pretrained, ways)
