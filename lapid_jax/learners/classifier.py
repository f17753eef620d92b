"""A few-shot classifier: a backbone, a head, and an inner loop that fits them to a support set."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from flax.errors import InvalidRngError
from ml_collections import ConfigDict

from lapid_jax import backend
from lapid_jax.data.episodes import UNUSED, Episode, Episodes
from lapid_jax.data.images import ImageShape, Pixels
from lapid_jax.errors import UserError, some
from lapid_jax.estimators import Unroll
from lapid_jax.inner_loop import InnerStep
from lapid_jax.learners.adaptation import Adaptation, InnerLoop, InnerLoss
from lapid_jax.models import BACKBONES, Backbone
from lapid_jax.models.heads import CONSTANTS, HEADS, Head, balanced_loss
from lapid_jax.settings import Change, Group, setting
from lapid_jax.weights import Params, PyTree, Weights


@dataclasses.dataclass(frozen=True)
class Network(Group, section="model"):
    """The parts of a classifier."""

    name: str = setting("conv4", "The backbone", choices=BACKBONES)
    head: str = setting("cosine", "How a task's classifier starts", Change.EVALUATION, choices=HEADS)
    norm: str = setting(
        "support",
        "Whose statistics normalise a query",
        Change.EVALUATION,
        choices=("support", "batch", "frozen", "running"),
    )


class Fitted(NamedTuple):
    """A classifier for one task."""

    params: Params
    stats: PyTree
    """The statistics that normalised the support set."""


def _flat(backbone: PyTree, head: PyTree) -> Params:
    return traverse_util.flatten_dict({"backbone": backbone, "head": head}, sep="/")


def _nested(params: Params) -> PyTree:
    return traverse_util.unflatten_dict(params, sep="/")


@dataclasses.dataclass(frozen=True)
class Classifier:
    """Pure functions of weights `{"backbone", "head", "rule"}`, and `"stats"` if normalisation uses stored ones."""

    backbone: Backbone
    head: Head
    norm: str
    adaptation: Adaptation
    shape: ImageShape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    masks: bool = False
    """Whether a label with no example is ruled out, so that one program serves tasks of any ways."""

    @classmethod
    def from_config(cls, config: ConfigDict) -> "Classifier":
        """The classifier that a config describes."""
        network, pixels, episode = Network.read(config), Pixels.read(config), Episodes.read(config)
        backbone = BACKBONES.build(config)
        if not isinstance(backbone, Backbone):
            raise UserError(f"the model {network.name} must subclass lapid_jax.extend.Backbone")
        if pixels.image_size < backbone.smallest_image:
            raise UserError(f"{network.name} needs data.image_size of at least {backbone.smallest_image}")
        work = episode.ways * episode.shots * pixels.image_size**2 * InnerLoop.read(config).steps
        large = work > backbone.remat_above * backend.current().remat_factor
        adaptation = Adaptation.from_config(config, large)
        head = HEADS[network.head]
        head = head.for_groups(backbone.groups(pixels.image_size)) if head.for_groups else head
        return cls(
            backbone, head, network.norm, adaptation, pixels.shape, pixels.mean, pixels.std, episode.vary
        )

    def least_bytes(self, images: int) -> int:
        """A quick lower bound on the memory of adapting to that many images at once."""
        width = self.backbone.filters / type(self.backbone).filters
        return int(images * self.shape.size**2 * self.backbone.bytes_per_pixel * width / 4)

    def init(self, key: jax.Array, ways: int) -> Weights:
        """Fresh weights."""
        backbone_key, head_key, rule_key = jax.random.split(key, 3)
        features, variables = self.backbone.init_with_output(backbone_key, self._blank())
        if others := set(variables) - {"params", "stats"}:
            raise UserError(
                f"a backbone cannot keep {some(others)}; in place of nn.BatchNorm use lapid_jax.models.Norm"
            )
        # The rule sees a head of one class, so what it learns for the head broadcasts to any number.
        adapted = self.adaptation.adapted_part(_flat(variables["params"], self.blank_head(features.shape[1])))
        weights = {
            "backbone": variables["params"],
            "head": self.head.init(head_key, features.shape[1], ways),
            "rule": self.adaptation.rule.init(rule_key, adapted),
        }
        if self._stores:
            weights["stats"] = traverse_util.path_aware_map(
                lambda path, value: jnp.full_like(value, path[-1] == "variance"), variables.get("stats", {})
            )
        return weights

    def _blank(self) -> PyTree:
        return self.prepare(jnp.zeros((1, self.shape.size, self.shape.size, self.shape.channels), jnp.uint8))

    def width(self, weights: Weights) -> int:
        """How many features an image has."""
        return jax.eval_shape(self.encode, weights["backbone"], self._blank())[0].shape[1]

    def blank_head(self, width: int) -> Params:
        """The layers of a head of one class."""
        if self.head.for_groups:
            groups = self.backbone.groups(self.shape.size) or {"kernel": width}
            return {name: jnp.zeros((size, 1)) for name, size in groups.items()}
        return {"kernel": jnp.zeros((width, 1)), "bias": jnp.zeros(1)}

    def prepare(self, images: jax.Array) -> PyTree:
        """From uint8 images to the backbone's input."""
        scaled = (images.astype(float) / 255 - np.array(self.mean)) / np.array(self.std)
        return self.backbone.prepare(scaled)

    def encode(
        self, backbone: PyTree, prepared: PyTree, stats: PyTree = None, stages: range | None = None
    ) -> tuple[PyTree, PyTree]:
        """Features, and the statistics that normalised them: `stats`, or else those of these images.

        With `stages`, only those run, on the output of the stages before.
        """
        if stages is not None and not stages:
            return prepared, stats or {}
        part = () if stages is None or stages == self._all_stages else (stages.start, stages.stop)
        try:
            if stats is not None:
                return self.backbone.apply({"params": backbone, "stats": stats}, prepared, *part), stats
            features, measured = self.backbone.apply({"params": backbone}, prepared, *part, mutable="stats")
        except InvalidRngError as error:
            raise UserError("a backbone gets no random numbers, so it cannot use dropout") from error
        return features, measured.get("stats", {})

    @property
    def _all_stages(self) -> range:
        return range(len(self.backbone.stages()))

    def adapted_names(self, weights: Weights) -> list[str]:
        """The rule's layers, in its order."""
        return sorted(filter(self.adaptation.adapts, _flat(weights["backbone"], self.blank_head(1))))

    def _moving_stages(self, weights: Weights) -> range:
        """The stages from the first that the inner loop changes. Those before it are the trunk."""
        names = self.adapted_names(weights) if self.adaptation.steps else []
        stages = self.backbone.stages()

        def stage_of(name: str) -> int:
            """`block12` is not of `block1`, and a weight that no stage names may be used by the first."""
            owners = [stage for stage in stages if name.startswith(f"backbone/{stage}")]
            return stages.index(max(owners, key=len)) if owners else 0

        moving = [stage_of(name) for name in names if name.startswith("backbone/")]
        return range(min(moving, default=len(stages)), len(stages))

    def _trunk(self, weights: Weights, images: jax.Array, stats: PyTree) -> tuple[PyTree, PyTree]:
        """The input of the moving stages, which is the same at every inner step, and the trunk's statistics."""
        x = self.prepare(images)
        used: dict[str, PyTree] = {}
        for index in range(self._moving_stages(weights).start):
            stage = functools.partial(self.encode, stages=range(index, index + 1))
            run = jax.checkpoint(stage) if self.adaptation.remat else stage
            x, measured = run(weights["backbone"], x, stats)
            used |= measured
        return x, used

    def fit(
        self,
        weights: Weights,
        images: jax.Array,
        labels: jax.Array,
        ways: int,
        probe: Callable[[Fitted, InnerStep], PyTree] = lambda fitted, step: None,
        noise: jax.Array | None = None,
    ) -> tuple[Fitted, PyTree]:
        """Adapts to a support set. Also returns `probe` of the classifier before each step."""
        trunk = self._trunk(weights, images, self._stored(weights))
        return self._fit(weights, trunk, labels, ways, probe, noise)

    @property
    def _stores(self) -> bool:
        return self.norm in ("frozen", "running")

    def _stored(self, weights: Weights) -> PyTree:
        return weights["stats"] if self._stores else None

    def _fit(
        self,
        weights: Weights,
        trunk: tuple[PyTree, PyTree],
        labels: jax.Array,
        ways: int,
        probe: Callable[[Fitted, InnerStep], PyTree],
        noise: jax.Array | None,
    ) -> tuple[Fitted, PyTree]:
        start, loss = self._support_loss(weights, trunk, labels, ways)
        params, probed = self.adaptation.run(
            weights["rule"], start, loss, lambda current, step: probe(Fitted(current, step.aux), step), noise
        )
        return Fitted(params, loss(params, None)[1]), probed

    def _support_loss(
        self, weights: Weights, trunk: tuple[PyTree, PyTree], labels: jax.Array, ways: int
    ) -> tuple[Params, InnerLoss]:
        """The parameters before the first inner step, and the inner loss, whose aux is the statistics."""
        one_hot, moving = jax.nn.one_hot(labels, ways), self._moving_stages(weights)

        def encode(backbone: PyTree) -> tuple[jax.Array, PyTree]:
            features, stats = self.encode(backbone, trunk[0], self._stored(weights), moving)
            return features, trunk[1] | stats

        def loss(params: Params, _: None) -> tuple[jax.Array, PyTree]:
            features, stats = encode(_nested(params)["backbone"])
            if self.head.loss:
                return self.head.loss(_nested(params)["head"], features, one_hot), stats
            return balanced_loss(self.logits(weights, params, features), one_hot), stats

        head = self.head.start(weights["head"], encode(weights["backbone"])[0], one_hot)
        if self.masks:
            # A head's own mask, a huge bias, would swamp what a generator reads.
            present = one_hot.max(0)
            layers = {name: layer * present for name, layer in head.items() if name != CONSTANTS}
            head = layers | {CONSTANTS: head.get(CONSTANTS, {}) | {"present": present}}
        return _flat(weights["backbone"], head), loss

    def unroll(
        self, ways: int, varied: Callable[[Episode], Episode], judge: Callable[[jax.Array, Episode], PyTree]
    ) -> Unroll:
        """The inner loop in parts, on `varied` episodes. `judge` gives the outer loss and its aux from the logits."""

        def prepared(weights: Weights, task: Episode) -> tuple[PyTree, Params, InnerLoss]:
            trunk = self._trunk(weights, varied(task).support, self._stored(weights))
            return trunk[1], *self._support_loss(weights, trunk, task.support_labels, ways)

        def start(weights: Weights, task: Episode) -> PyTree:
            return self.adaptation.start(weights["rule"], prepared(weights, task)[1], task.noise)

        def advance(
            weights: Weights, inner: PyTree, task: Episode, first: jax.Array | int, steps: int
        ) -> PyTree:
            _, params, loss = prepared(weights, task)
            return self.adaptation.advance(weights["rule"], params, loss, inner, steps, task.noise)

        def outer_loss(weights: Weights, inner: PyTree, task: Episode) -> PyTree:
            trunk_stats, first, loss = prepared(weights, task)
            params = first | inner[0]
            encode = self._query_encoder(weights, varied(task).query, trunk_stats, ways)
            return judge(self.logits(weights, params, encode(Fitted(params, loss(params, None)[1]))), task)

        return Unroll(self.adaptation.steps, start, advance, outer_loss, has_aux=True)

    def features(self, fitted: Fitted, prepared: PyTree, stages: range | None = None) -> jax.Array:
        """Features of queries. Only `batch` normalisation lets them depend on each other."""
        stats = None if self.norm == "batch" else fitted.stats
        return self.encode(_nested(fitted.params)["backbone"], prepared, stats, stages)[0]

    def logits(self, weights: Weights, params: Params, features: jax.Array) -> jax.Array:
        """Class scores of features."""
        head = _nested(params)["head"]
        logits = self.head.logits(weights["head"], head, features)
        return jnp.where(head[CONSTANTS]["present"] > 0, logits, -1e4) if self.masks else logits

    def _query_encoder(
        self, weights: Weights, images: jax.Array, trunk_stats: PyTree, ways: int
    ) -> Callable[[Fitted], jax.Array]:
        """`features` of an episode's queries. Where memory is short, it takes them a class at a time."""
        features = functools.partial(self.features, stages=self._moving_stages(weights))

        def trunk(part: jax.Array) -> PyTree:
            return self._trunk(weights, part, None if self.norm == "batch" else trunk_stats)[0]

        if self.norm == "batch" or not self.adaptation.remat:
            return functools.partial(features, prepared=trunk(images))
        parts = jax.lax.map(trunk, images.reshape(ways, -1, *images.shape[1:]))

        def encode(fitted: Fitted) -> jax.Array:
            one_part = jax.checkpoint(functools.partial(features, fitted), prevent_cse=False)
            return jax.lax.map(one_part, parts).reshape(len(images), -1)

        return encode

    def query_logits(
        self, weights: Weights, task: Episode, ways: int, every_step: bool | jax.Array
    ) -> jax.Array:
        """An episode's logits after each inner step from 0, or after just the last, on a leading axis.

        If `every_step` is an array, it decides as the program runs whether the earlier rows are computed or zero.
        """
        trunk = self._trunk(weights, task.support, self._stored(weights))
        encode = self._query_encoder(weights, task.query, trunk[1], ways)
        return self._adapted_logits(weights, task, ways, every_step, trunk, encode)

    def encode_once(self, weights: Weights, task: Episode) -> tuple[Episode, PyTree]:
        """For training a head alone: the task with features in place of images, and their statistics."""
        if self._moving_stages(weights):
            raise UserError(
                "train.folds, train.turn_loss and model.norm=running encode each image once, "
                "so they need model.adapt=head/*"
            )
        if self.norm == "running":
            features, stats = self._trunk(weights, jnp.concatenate([task.support, task.query]), None)
            support, query = jnp.split(features, [len(task.support)])
        else:
            support, stats = self._trunk(weights, task.support, self._stored(weights))
            query = self._trunk(weights, task.query, None if self.norm == "batch" else stats)[0]
        return task._replace(support=support, query=query), stats

    def folded_logits(
        self, weights: Weights, task: Episode, ways: int, every_step: bool | jax.Array, kept: Sequence[int]
    ) -> jax.Array:
        """`query_logits` of each fold of an encoded task.

        A fold makes other images of the classes the support, and uses as many shots of them as `kept` says.
        """
        by_class = jnp.hstack([x.reshape(ways, -1, x.shape[1]) for x in (task.support, task.query)])
        shots, stride = len(task.support) // ways, by_class.shape[1] // len(kept)

        def of_fold(rolled: jax.Array, count: jax.Array) -> jax.Array:
            support, query = (x.reshape(-1, x.shape[2]) for x in jnp.split(rolled, [shots], 1))
            labels = jnp.where(np.arange(len(support)) % shots < count, task.support_labels, UNUSED)
            fold = task._replace(support_labels=labels)
            return self._adapted_logits(weights, fold, ways, every_step, (support, {}), lambda fitted: query)

        rolled = jnp.stack([jnp.roll(by_class, -fold * stride, 1) for fold in range(len(kept))])
        return jax.vmap(of_fold, out_axes=1)(rolled, jnp.array(kept))

    def _adapted_logits(
        self,
        weights: Weights,
        task: Episode,
        ways: int,
        every_step: bool | jax.Array,
        trunk: tuple[PyTree, PyTree],
        encode: Callable[[Fitted], jax.Array],
    ) -> jax.Array:
        def predict(fitted: Fitted) -> jax.Array:
            return self.logits(weights, fitted.params, encode(fitted))

        def probe(fitted: Fitted, step: InnerStep) -> jax.Array | None:
            if isinstance(every_step, bool):
                return predict(fitted) if every_step else None
            # Without the checkpoint, the idle branch would have to fill all of the other's activations with zeros.
            active = jax.checkpoint(predict, prevent_cse=False)
            blank = jnp.zeros((len(task.query), ways))
            return jax.lax.cond(every_step, active, lambda _: blank, fitted)

        fitted, earlier = self._fit(weights, trunk, task.support_labels, ways, probe, task.noise)
        last = predict(fitted)[None]
        return last if earlier is None else jnp.concatenate([earlier, last])
