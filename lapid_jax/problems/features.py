"""Learning the rule that `predict` runs on pretrained features, across domains of images."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from lapid_jax.data import domains, episodes
from lapid_jax.data.classes import SPLITS
from lapid_jax.data.domains import AnyShape
from lapid_jax.data.episodes import UNUSED, Episode
from lapid_jax.errors import UserError, some
from lapid_jax.learners.adaptation import Adaptation, InnerLoop
from lapid_jax.learners.encoder import SHAPE, Encoder, Features
from lapid_jax.learners.probe import Probe
from lapid_jax.models.pretrained import load_pretrained
from lapid_jax.outer.base import Outcome
from lapid_jax.outer.descent import Descent
from lapid_jax.problems.base import Problem, Seen, Tasks
from lapid_jax.problems.classification import accuracy
from lapid_jax.settings import Change, Group, Traits, says, setting
from lapid_jax.weights import Weights

# Most tasks have few classes, and cost far less without the columns of the others.
_NARROW = 10


@dataclass(frozen=True)
class _Domains(Group, section="data"):
    name: str = setting("domains", "What the results call the data", Change.EVALUATION)
    path: str = setting("", "A folder with a folder, an archive or a list for each domain", Change.FREELY)
    validation: tuple[str, ...] = setting((), "The domains that choose the checkpoint")
    test: tuple[str, ...] = setting((), "The domains that are only scored", Change.EVALUATION)

    def divided(self, splits: Collection[str]) -> dict[str, list[Path]]:
        """The domains of each of those splits. Those that no setting names are for training."""
        if not self.path:
            raise UserError(
                "this config needs --config.data.path=PATH, with a folder of classes for each domain"
            )
        found = {entry.name: entry for entry in Path(self.path).iterdir() if not entry.name.startswith(".")}
        if both := set(self.validation) & set(self.test):
            raise UserError(f"{some(sorted(both))} cannot be in both data.validation and data.test")
        others = sorted(found.keys() - {*self.validation, *self.test})
        names = {"train": others, "val": list(self.validation), "test": list(self.test)}
        for split in splits:
            if not names[split] or not set(names[split]) <= found.keys():
                raise UserError(
                    f"data.validation and data.test must each name some of {some(sorted(found), 20) or 'the domains'} "
                    f"in {self.path}, and leave others to train on"
                )
        return {split: [found[name] for name in names[split]] for split in splits}


@says(
    Traits(
        uses=(_Domains, AnyShape, Features, InnerLoop, Descent),
        ignores=("train.muon", "model.adapt", "rule.noise", "rule.proximal"),
    )
)
def features(config: ConfigDict, seen: Seen | None = None, splits: Collection[str] = SPLITS) -> Problem:
    """A linear classifier on a pretrained network that stays fixed. Whole domains are left out of training."""
    shape, settings, divided = (
        AnyShape.read(config),
        Features.read(config),
        _Domains.read(config).divided(splits),
    )
    encoder = Encoder(load_pretrained(settings.name), settings.readouts)
    probe = Probe(encoder.groups, Adaptation.from_config(config))
    encode = functools.partial(encoder, copies=settings.copies)
    pools = {split: domains.pool(paths, SHAPE, encode) for split, paths in divided.items()}
    names = {split: [path.name for path in paths] for split, paths in divided.items()}

    def outputs(weights: Weights, task: Episode, every_step: bool) -> jax.Array:
        def logits(ways: int) -> jax.Array:
            own = probe.query_logits(weights, task.support, task.support_labels, task.query, ways, every_step)
            return jnp.pad(own, [(0, 0), (0, 0), (0, shape.ways - ways)], constant_values=-1e4)

        if shape.ways <= _NARROW:
            return logits(shape.ways)
        return jax.lax.cond(
            task.support_labels.max() < _NARROW, lambda: logits(_NARROW), lambda: logits(shape.ways)
        )

    def loss(weights: Weights, task: Episode, progress: jax.Array) -> tuple[jax.Array, Outcome]:
        logits, labels = outputs(weights, task, False)[0], task.query_labels
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, shape.ways))
        # Nearly the loss itself, unless the steps overshot: such a task must teach the rule, not swamp the others.
        return 3 * jnp.arcsinh(losses.mean(where=labels != UNUSED) / 3), Outcome(accuracy(logits, labels))

    def tasks(pool: domains.Pool) -> Tasks:
        rows = pool.features.reshape(-1, pool.features.shape[-1])
        return Tasks(functools.partial(shape.draw, pool=pool), rows, episodes.load)

    scored, earlier = config.eval.split, {name for split in (seen or {}).values() for name in split}
    return Problem(
        metric="accuracy",
        higher_is_better=True,
        tasks={split: tasks(pool) for split, pool in pools.items()},
        init=probe.init,
        loss=loss,
        outputs=outputs,
        score=lambda logits, task: accuracy(logits, task.query_labels),
        protocol={
            **vars(shape),
            "vary": True,
            "domains": names[scored],
            "digest": pools[scored].digest,
            "contaminated": scored == "test" and bool(earlier & set(names[scored])),
        },
        classes={split: names[split] for split in ("train", "val") if split in names},
        digest="".join(pools[split].digest for split in ("train", "val") if split in pools),
        backbone=Path(settings.name).name,
    )
