"""Few-shot classification, learned from episodes or by ordinary supervised training."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from lapid_jax.config import call_with
from lapid_jax.data import augmentation, episodes
from lapid_jax.data.classes import benchmarks
from lapid_jax.data.episodes import Episode
from lapid_jax.data.sources import SOURCES, open_data, open_given
from lapid_jax.data.store import Split
from lapid_jax.errors import UserError
from lapid_jax.models.heads import init_linear
from lapid_jax.problems.adaptation import blend_step_losses
from lapid_jax.problems.base import Outcome, Problem, Seen, Tasks, Weights
from lapid_jax.problems.classifier import Classifier
from lapid_jax.problems.inspection import features_and_gains, spectrum_watch
from lapid_jax.problems.views import Views


def _accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    # A diverged task counts as wrong, whatever argmax makes of NaN.
    return jnp.mean((logits.argmax(-1) == labels) & jnp.isfinite(logits).all(-1))


def _nearest_pixels(task: Episode) -> jax.Array:
    support, query = (images.reshape(len(images), -1) / 255 - 0.5 for images in (task.support, task.query))
    closeness = 2 * jnp.dot(query, support.T, precision="highest") - jnp.sum(support * support, 1)
    return jnp.mean(task.support_labels[closeness.argmax(1)] == task.query_labels)


def _varied(config: ConfigDict, task: Episode) -> Episode:
    """A training task with its rotations and augmentation applied."""
    halves = []
    keys = jax.random.split(jax.random.wrap_key_data(task.noise))
    for key, images, labels in zip(
        keys, (task.support, task.query), (task.support_labels, task.query_labels), strict=True
    ):
        if config.data.rotations:
            images = augmentation.rotate(images, task.turns[labels])
        if config.data.augment:
            images = augmentation.mirror_and_shift(key, images)
        if config.data.warp:
            images = augmentation.warp(jax.random.fold_in(key, 2), images, config.data.warp)
        halves.append(images)
    return task._replace(support=halves[0], query=halves[1])


def _open(config: ConfigDict, classifier: Classifier) -> dict[str, Split]:
    data = config.data
    if data.name in SOURCES:
        given = call_with(SOURCES[data.name], data, config.extra)
        return open_given(data.name, given, classifier.shape, data.split_seed, config.episode.ways)
    return open_data(data.name, data.path, classifier.shape, data.split_seed, config.episode.ways)


def classification(
    config: ConfigDict, seen: Seen | None = None, splits: Collection[str] = ("train", "val", "test")
) -> Problem:
    """Meta-learning on episodes.

    Args:
        config: The run's config.
        seen: Kept out of every later split.
        splits: Those that will be used, and so must be large enough.
    """
    classifier, views = Classifier.from_config(config), Views.from_config(config)
    ways, shots, queries = config.episode.ways, config.episode.shots, config.episode.queries
    released, fade = config.protocol == "released", config.train.multi_step_loss
    if released and config.model.norm != "batch":
        raise UserError("the released protocol needs model.norm=batch; --preset released sets both")
    train_ways = config.train.ways or ways
    if train_ways < 2:
        raise UserError("train.ways must be at least 2, or 0 for episode.ways")
    if train_ways != ways and config.model.head == "learned":
        raise UserError(
            "a learned head has a fixed number of classes, so train.ways cannot differ from episode.ways"
        )
    data = _open(config, classifier)
    trained_on, chosen_on = (set((seen or {}).get(name, ())) for name in ("train", "val"))
    barred = {"train": set(), "val": trained_on, "test": trained_on | chosen_on}
    usable = {name: split.without(barred[name]) for name, split in data.items()}
    # Files that only number their classes hide the names, but the benchmark's list still has them.
    listed = benchmarks().get(config.data.name) or {name: split.names for name, split in data.items()}

    def tasks(name: str) -> Tasks:
        count = train_ways if name == "train" else ways
        episodes.check_split(usable[name], name, count, shots + queries)
        rotations = config.data.rotations and name == "train"

        def draw(key: jax.Array) -> Episode:
            return episodes.draw_episode(key, usable[name], count, shots, queries, rotations, released)

        return Tasks(draw, usable[name].images, episodes.load)

    def outputs(weights: Weights, task: Episode, every_step: bool) -> jax.Array:
        viewed = task._replace(
            support=views.of(task.support),
            support_labels=views.labels(task.support_labels),
            query=views.of(task.query),
        )
        return views.merge(classifier.query_logits(weights, viewed, ways, every_step))

    def loss(weights: Weights, task: Episode, progress: jax.Array) -> tuple[jax.Array, Outcome]:
        logits = classifier.query_logits(
            weights, _varied(config, task), train_ways, fade > 0 and jnp.less(progress, fade)
        )
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(task.query_labels, train_ways)).mean(1)
        return blend_step_losses(losses, progress, fade), Outcome(_accuracy(logits[-1], task.query_labels))

    watched = config.train.log_spectra and config.rule.steps
    scored, whole = usable[config.eval.split], data[config.eval.split]
    return Problem(
        metric="accuracy",
        higher_is_better=True,
        tasks={name: tasks(name) for name in splits},
        init=functools.partial(classifier.init, ways=ways),
        loss=loss,
        outputs=outputs,
        score=lambda logits, task: _accuracy(logits, task.query_labels),
        references={"pixel_nearest_neighbour": _nearest_pixels},
        inspect=functools.partial(features_and_gains, classifier, scored, ways, shots),
        watch=spectrum_watch(classifier, data["train"], ways, shots) if watched else None,
        protocol={
            "data": config.data.name,
            "ways": ways,
            "shots": shots,
            "queries": queries,
            "classes": len(scored.names),
            "images": int(scored.counts.sum()),
            "digest": scored.digest,
            "seen_classes_left_out": len(whole.names) - len(scored.names),
            "contaminated": bool(
                barred[config.eval.split] & (set(listed[config.eval.split]) - set(whole.names))
            ),
            "distinct_classes": not released,
            "views": views.number,
            "normalisation": config.model.norm,
            "transductive": config.model.norm == "batch",
        },
        classes={name: [*data[name].names, *listed[name]] for name in ("train", "val")},
        digest=data["train"].digest + data["val"].digest,
    )


def supervised(
    config: ConfigDict, seen: Seen | None = None, splits: Collection[str] = ("train", "val", "test")
) -> Problem:
    """Ordinary classification of all training classes, validated and tested on episodes."""
    episodic = classification(config, seen, set(splits) - {"train"})
    classifier = Classifier.from_config(config)
    train = _open(config, classifier)["train"]
    if config.data.rotations or config.model.head == "learned":
        raise UserError(
            "supervised training needs data.rotations=false, and a model.head other than 'learned'"
        )

    def init(key: jax.Array) -> Weights:
        weights_key, classes_key = jax.random.split(key)
        weights = episodic.init(weights_key)
        features, _ = classifier.encode(
            weights["backbone"], classifier.prepare(jnp.asarray(train.images[:1]))
        )
        return weights | {"classes": init_linear(classes_key, features.shape[1], len(train.names))}

    def loss(weights: Weights, batch: Episode, progress: jax.Array) -> tuple[jax.Array, Outcome]:
        features, stats = classifier.encode(
            weights["backbone"], classifier.prepare(_varied(config, batch).support)
        )
        logits = classifier.head.logits(weights["head"], weights["classes"], features)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.support_labels)
        return losses.mean(), Outcome(
            _accuracy(logits, batch.support_labels), stats if "stats" in weights else None
        )

    def draw(key: jax.Array) -> Any:
        return episodes.draw_batch(key, train, config.train.batch_size)

    return episodic._replace(
        init=init, loss=loss, tasks={**episodic.tasks, "train": Tasks(draw, train.images, episodes.load)}
    )
