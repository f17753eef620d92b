"""Few-shot classification, learned from episodes or by ordinary supervised training."""

import functools
import math
from collections.abc import Collection
from dataclasses import astuple, dataclass

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from lapid_jax import memory
from lapid_jax.data import episodes
from lapid_jax.data.augmentation import Augmentation
from lapid_jax.data.classes import SPLITS
from lapid_jax.data.episodes import UNUSED, Episode, Episodes
from lapid_jax.data.images import Pixels
from lapid_jax.data.sources import Data, Division, source_of
from lapid_jax.data.store import Split, pooled
from lapid_jax.errors import UserError
from lapid_jax.learners.adaptation import Differentiation, InnerLoop, MultiStepLoss, blend_step_losses
from lapid_jax.learners.classifier import Classifier, Network
from lapid_jax.learners.inspection import Inspector, first_tasks, spectrum_watch
from lapid_jax.learners.turns import init_turns, turn_loss, turned
from lapid_jax.learners.views import Views
from lapid_jax.models import BACKBONES
from lapid_jax.models.heads import init_linear
from lapid_jax.outer.base import Outcome
from lapid_jax.outer.descent import Descent
from lapid_jax.outer.estimation import Estimation
from lapid_jax.problems.base import Problem, Seen, Tasks
from lapid_jax.run_settings import Scoring
from lapid_jax.settings import Change, Group, Traits, says, setting
from lapid_jax.weights import PyTree, Weights

MAX_IMAGES_A_STEP = 250_000
_INSPECTED_TASKS = 16


@dataclass(frozen=True)
class _Episodic(Group, section="train"):
    protocol: str = setting(
        "standard",
        "How episodes are drawn and scored",
        Change.EVALUATION,
        choices=("standard", "released"),
        key="protocol",
    )
    ways: int = setting(0, "Classes of a training episode; 0 is episode.ways", low=0, high=1000)
    shots: int = setting(
        0, "Support images a class in a training episode; 0 is episode.shots", low=0, high=1000
    )
    queries: int = setting(
        0, "Query images a class in a training episode; 0 is episode.queries", low=0, high=1000
    )
    turn_loss: float = setting(0.0, "The weight of a loss for telling which way up an image is", low=0)
    folds: int = setting(
        1, "Times that a training episode is divided into support and queries", low=1, high=100
    )
    fewer_shots: bool = setting(False, "The folds use from a few of the shots up to all")
    multi_step_loss: MultiStepLoss = 0.0
    log_spectra: bool = setting(False, "Log the spectra of inner gradients and updates", Change.FREELY)

    def in_training(self, shape: Episodes) -> Episodes:
        """The shape of a training episode."""
        return Episodes(
            self.ways or shape.ways, self.shots or shape.shots, self.queries or shape.queries, shape.vary
        )

    def shots_of_folds(self, shape: Episodes) -> list[int]:
        """How many each fold uses."""
        shots = self.in_training(shape).shots
        return [
            math.ceil(shots * (fold + 1) / self.folds) if self.fewer_shots else shots
            for fold in range(self.folds)
        ]


@dataclass(frozen=True)
class _Batches(Group, section="train"):
    batch_size: int = setting(32, "Images in each of a step's meta_batch parts", low=1)


_USES = (Data, Pixels, Augmentation, Episodes, Network, InnerLoop, Descent, _Episodic, Views)


def accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """A diverged task counts as wrong, whatever argmax makes of NaN."""
    return jnp.mean((logits.argmax(-1) == labels) & jnp.isfinite(logits).all(-1), where=labels != UNUSED)


def _nearest_pixels(task: Episode) -> jax.Array:
    support, query = (images.reshape(len(images), -1) / 255 - 0.5 for images in (task.support, task.query))
    closeness = 2 * jnp.dot(query, support.T, precision="highest") - jnp.sum(support * support, 1)
    nearest = jnp.where(task.support_labels == UNUSED, -jnp.inf, closeness).argmax(1)
    return jnp.mean(task.support_labels[nearest] == task.query_labels, where=task.query_labels != UNUSED)


def _check_settings(classifier: Classifier, settings: _Episodic, shape: Episodes, training: bool) -> None:
    """Refuses settings that contradict each other."""
    released, trained = settings.protocol == "released", settings.in_training(shape)
    faults = {
        "the released protocol needs model.norm=batch; --preset released sets both": (
            released and classifier.norm != "batch"
        ),
        "the released protocol has episodes of one shape, so it takes no episode.vary": released
        and shape.vary,
        "train.ways must be at least 2, or 0 for episode.ways": trained.ways < 2,
        "a learned head has a fixed number of classes, so it takes no train.ways or episode.vary": (
            (trained.ways != shape.ways or shape.vary) and not classifier.head.any_ways
        ),
        "with episode.vary, train.folds must be 1": training and shape.vary and settings.folds > 1,
        "train.folds must be at most a training episode's shots + queries": (
            training and settings.folds > trained.shots + trained.queries
        ),
    }
    for message, applies in faults.items():
        if applies:
            raise UserError(message)


def _check_size(config: ConfigDict, classifier: Classifier, views: Views, training: bool) -> None:
    """Refuses what clearly cannot be done, before any image is decoded."""
    shape = Episodes.read(config)
    trained = _Episodic.read(config).in_training(shape)
    needed = classifier.least_bytes(
        max(shape.ways * shape.shots * views.number, trained.ways * trained.shots * training)
    )
    if needed > memory.device_bytes(sharing=1):
        remedy = "lower data.image_size, model.filters, episode.ways, episode.shots or eval.views"
        raise memory.too_large("one task", needed, remedy, sharing=1)
    images = config.train.meta_batch * trained.ways * (trained.shots + trained.queries)
    if training and images > MAX_IMAGES_A_STEP:
        raise UserError(
            f"a step would take {images:,} images, over the limit of {MAX_IMAGES_A_STEP:,}; lower train.meta_batch"
        )


def _episodic(
    config: ConfigDict, seen: Seen, splits: Collection[str], drawn: Collection[str]
) -> tuple[Problem, Classifier, Split]:
    """The problem, with episodes of the `drawn` splits; its classifier; and its training images."""
    classifier, settings, views = Classifier.from_config(config), _Episodic.read(config), Views.read(config)
    shape, augmentation, scored_split = (
        Episodes.read(config),
        Augmentation.read(config),
        Scoring.read(config).split,
    )
    ways, train_ways, fade = shape.ways, settings.in_training(shape).ways, settings.multi_step_loss
    released = settings.protocol == "released"
    encodes_once = settings.folds > 1 or settings.turn_loss or classifier.norm == "running"
    _check_settings(classifier, settings, shape, training="train" in drawn)
    _check_size(config, classifier, views, training="train" in drawn)
    source = source_of(config)
    data = source.open(classifier.shape, Division(Data.read(config).split_seed, ways))
    if "train" in splits and classifier.norm == "running" and len(data["train"].weights) > 1:
        raise UserError(
            "model.norm=running stores one source's statistics; for a mixture use model.norm=support"
        )
    trained_on, chosen_on = set(seen.get("train", ())), set(seen.get("val", ()))
    if source.splits_are_ours and "train" not in splits and not trained_on >= set(data["train"].names):
        # The weights were trained on other data, so only classes that validate here need holding back.
        data["test"] = pooled([data[name] for name in SPLITS if name == "test" or name not in splits])
    listed = source.official or {name: split.names for name, split in data.items()}
    classes = {name: [*data[name].names, *listed[name]] for name in ("train", "val")}
    if "train" in splits:  # In a mixture, one source may train on a class that another holds out.
        trained_on, chosen_on = trained_on | set(classes["train"]), chosen_on | set(classes["val"])
    barred = {"train": set(), "val": trained_on, "test": trained_on | chosen_on}
    usable = {name: split.without(barred[name]) for name, split in data.items()}

    def tasks(name: str) -> Tasks:
        count, shots, queries, _ = astuple(settings.in_training(shape) if name == "train" else shape)
        episodes.check_split(usable[name], name, count, shots + queries)
        rotations = augmentation.rotations and name == "train"

        def draw(key: jax.Array) -> Episode:
            drawn = episodes.draw_episode(key, usable[name], count, shots, queries, rotations, released)
            return episodes.thinned(drawn) if shape.vary else drawn

        return Tasks(draw, usable[name].images, episodes.load)

    def outputs(weights: Weights, task: Episode, every_step: bool, views: Views = views) -> jax.Array:
        viewed = task._replace(
            support=views.of(task.support),
            support_labels=views.labels(task.support_labels),
            query=views.of(task.query),
        )
        return views.merge(classifier.query_logits(weights, viewed, ways, every_step))

    def judge(logits: jax.Array, task: Episode) -> tuple[jax.Array, Outcome]:
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(task.query_labels, train_ways))
        return losses.mean(where=task.query_labels != UNUSED), Outcome(accuracy(logits, task.query_labels))

    def init(key: jax.Array) -> Weights:
        weights = classifier.init(key, ways)
        if settings.turn_loss:
            weights["classes"] = init_turns(jax.random.fold_in(key, 1), classifier.width(weights))
        return weights

    def encoded(weights: Weights, task: Episode) -> tuple[Episode, PyTree, jax.Array | float]:
        """The task as features, their statistics, and the loss of telling their orientation."""
        if not settings.turn_loss:
            return *classifier.encode_once(weights, task), 0.0
        others = turned(jnp.concatenate([task.support, task.query]))
        longer, stats = classifier.encode_once(
            weights, task._replace(query=jnp.concatenate([task.query, others]))
        )
        query, of_others = jnp.split(longer.query, [len(task.query)])
        lost = turn_loss(weights["classes"], jnp.concatenate([longer.support, query]), of_others)
        return longer._replace(query=query), stats, settings.turn_loss * lost

    def loss(weights: Weights, task: Episode, progress: jax.Array) -> tuple[jax.Array, Outcome]:
        every_step, varied = fade > 0 and jnp.less(progress, fade), augmentation.of(task)
        if encodes_once:
            features, stats, second_loss = encoded(weights, varied)
            logits = classifier.folded_logits(
                weights, features, train_ways, every_step, settings.shots_of_folds(shape)
            )
        else:
            logits, stats, second_loss = (
                classifier.query_logits(weights, varied, train_ways, every_step),
                None,
                0.0,
            )
        losses, outcomes = jax.vmap(judge, (0, None))(logits, task)
        outcome = Outcome(outcomes.metric[-1], stats if classifier.norm == "running" else None)
        return blend_step_losses(losses, progress, fade) + second_loss, outcome

    @functools.cache
    def inspected(name: str) -> list[Episode]:
        return first_tasks(tasks(name).draw, usable[name], _INSPECTED_TASKS)

    def watch(weights: Weights) -> dict[str, float]:
        return inspector.response(inspected("val"), weights) | (spectra(weights) if spectra else {})

    inspector = Inspector(classifier, ways, shape.shots)
    logs_spectra = settings.log_spectra and classifier.adaptation.steps
    spectra = spectrum_watch(classifier, data["train"], ways, shape.shots) if logs_spectra else None
    scored, whole = usable[scored_split], data[scored_split]
    problem = Problem(
        metric="accuracy",
        higher_is_better=True,
        tasks={name: tasks(name) for name in drawn},
        init=init,
        loss=loss,
        outputs=outputs,
        validation_outputs=functools.partial(outputs, views=Views()),
        score=lambda logits, task: accuracy(logits, task.query_labels),
        references={"pixel_nearest_neighbour": _nearest_pixels},
        inspect=lambda weights: inspector.arrays(scored, inspected(scored_split), weights),
        watch=watch,
        protocol={
            "name": settings.protocol,
            **vars(shape),
            "classes": len(scored.names),
            "images": int(scored.counts.sum()),
            "digest": scored.digest,
            "source_weights": list(scored.weights.values()),
            "seen_classes_left_out": len(whole.names) - len(scored.names),
            "contaminated": bool(barred[scored_split] & (set(listed[scored_split]) - set(whole.names))),
            "overlaps_imagenet": source.overlaps_imagenet,
            "other_images": scored.other_images,
            "distinct_classes": not released,
            "views": views.number,
            "normalisation": classifier.norm,
            "transductive": classifier.norm == "batch",
        },
        classes=classes,
        digest=data["train"].digest + data["val"].digest,
        ensemble=5 if released else 1,
        unroll=None if encodes_once else classifier.unroll(train_ways, augmentation.of, judge),
        recomputes=classifier.adaptation.remat,
        fixed=() if classifier.norm == "running" else ("stats/*",),
        backbone=BACKBONES.title(config),
    )
    return problem, classifier, data["train"]


@says(Traits(uses=(*_USES, Differentiation, Estimation)))
def classification(config: ConfigDict, seen: Seen | None = None, splits: Collection[str] = SPLITS) -> Problem:
    """Meta-learning on episodes. Classes `seen` are kept out of later splits, and `splits` will be used."""
    if "train" in splits and Network.read(config).norm == "frozen" and not config.model.init_from:
        raise UserError(
            "model.norm=frozen needs stored statistics: set model.init_from to pre-trained weights"
        )
    return _episodic(config, seen or {}, splits, splits)[0]


@says(
    Traits(
        uses=(*_USES, _Batches),
        ignores=(
            *(
                f"train.{name}"
                for name in (
                    "ways",
                    "shots",
                    "queries",
                    "folds",
                    "fewer_shots",
                    "turn_loss",
                    "multi_step_loss",
                )
            ),
            "rule.first_order",
        ),
    )
)
def supervised(config: ConfigDict, seen: Seen | None = None, splits: Collection[str] = SPLITS) -> Problem:
    """Ordinary classification of all training classes, validated and tested on episodes."""
    episodic, classifier, train = _episodic(config, seen or {}, splits, set(splits) - {"train"})
    augmentation = Augmentation.read(config)
    if augmentation.rotations or not classifier.head.any_ways or classifier.head.for_groups:
        raise UserError(
            "supervised training needs data.rotations=false, and a model.head other than 'learned' or 'least_squares'"
        )

    def init(key: jax.Array) -> Weights:
        weights_key, classes_key = jax.random.split(key)
        weights = episodic.init(weights_key)
        return weights | {"classes": init_linear(classes_key, classifier.width(weights), len(train.names))}

    def loss(weights: Weights, batch: Episode, progress: jax.Array) -> tuple[jax.Array, Outcome]:
        features, stats = classifier.encode(
            weights["backbone"], classifier.prepare(augmentation.of(batch).support)
        )
        logits = classifier.head.logits(weights["head"], weights["classes"], features)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.support_labels)
        return losses.mean(), Outcome(
            accuracy(logits, batch.support_labels), stats if "stats" in weights else None
        )

    draw = functools.partial(episodes.draw_batch, split=train, size=_Batches.read(config).batch_size)
    tasks = {**episodic.tasks, "train": Tasks(draw, train.images, episodes.load)}
    return episodic._replace(init=init, loss=loss, tasks=tasks, fixed=(), unroll=None)
