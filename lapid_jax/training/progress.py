"""A run in the middle of training: how it begins, and what a checkpoint keeps of it."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from lapid_jax import memory
from lapid_jax.errors import UserError, some
from lapid_jax.learners.adaptation import ADJOINTS
from lapid_jax.outer.base import Outer
from lapid_jax.outer.estimation import ESTIMATORS
from lapid_jax.problems import Problem
from lapid_jax.records import Choice, Record
from lapid_jax.run_settings import Start
from lapid_jax.settings import traits_of
from lapid_jax.training import runtime
from lapid_jax.training.checkpoints import Checkpoint
from lapid_jax.training.scoring import remedy, stream_key
from lapid_jax.training.step import TrainState, hyperparameters, initial_state
from lapid_jax.training.warm_start import Origin, warm_start
from lapid_jax.weights import Weights, filled, matching, merged, named_arrays, split


@dataclasses.dataclass
class Progress:
    """The step's state, the weights that never move, and the moving ones that were best on validation."""

    state: TrainState
    fixed: Weights
    best: list[Weights]
    record: Record

    def checkpoint(self) -> Checkpoint:
        """The hyperparameters are left out: they come from the config, whose `train.steps` may grow."""
        state = jax.device_get(self.state._replace(hyperparameters={}))
        return Checkpoint(named_arrays({"state": state, "fixed": self.fixed, "best": self.best}), self.record)

    def consider(self, weights: Weights, score: float | None, higher_is_better: bool, keep: int) -> None:
        """Keeps the weights if they are among the best. A tie goes to the later model."""

        def badness(entry: tuple[Choice, Weights]) -> float:
            if (value := entry[0]["score"]) is None:
                return math.inf
            return -value if higher_is_better else value

        new = Choice(step=self.record["step"], score=score), weights
        kept = sorted([new, *zip(self.record["best"], self.best, strict=True)], key=badness)[:keep]
        self.record["best"], self.best = [choice for choice, _ in kept], [model for _, model in kept]

    def close_tally(self, skipped: int) -> None:
        """Begins the means of the next log line."""
        self.state = self.state._replace(tally=runtime.replicate(np.zeros_like(self.state.tally)))
        if self.record["skipped_steps"] is not None:
            self.record["skipped_steps"] += skipped


def _check_reach(config: ConfigDict, moving: Weights) -> None:
    """Refuses to leave weights at their random start because no gradient reaches them."""
    for table in (ADJOINTS, ESTIMATORS):
        if not (name := config.get(table.section, {}).get("name")):
            continue
        traits, chosen = traits_of(table[name]), f"{table.section}.name={name}"
        if jax.tree.leaves(moving["rule"]) and not traits.learns_rule:
            raise UserError(f"{chosen} cannot train a learned rule; choose one such as sgd or pid")
        if not (traits.learns_unadapted or "*" in config.model.adapt or config.model.init_from):
            raise UserError(
                f"{chosen} trains only what adapts: set model.adapt to '*', or give model.init_from"
            )


def _begin(config: ConfigDict, problem: Problem, outer: Outer, key: jax.Array) -> tuple[TrainState, Weights]:
    """The state before the first step, and the fixed weights."""
    start, weights = Start.read(config), problem.init(key)
    model = {name: part for name, part in weights.items() if name != "stats"}
    for pattern in start.fixed:
        if not matching(model, [pattern]):
            raise UserError(f"{pattern} in model.fixed matches none of {some(named_arrays(model), 8)}")
    names = matching(model, start.fixed) | matching(weights, problem.fixed)
    if not start.learn_init:
        names |= named_arrays(model | {"rule": None}).keys()
    moving, fixed = split(weights, names)
    _check_reach(config, moving)
    tasks = problem.tasks["train"]
    like = jax.eval_shape(lambda store: tasks.load(store, tasks.draw(key)), tasks.store)
    blank = jax.tree.map(lambda x: jnp.zeros((config.train.meta_batch, *x.shape), x.dtype), like)
    return initial_state(moving, fixed, outer, config.train.steps, blank), fixed


def fresh(config: ConfigDict, problem: Problem, outer: Outer, origin: Origin) -> Progress:
    """A run at step 0."""
    key = stream_key(config.seed, "init")
    begin = jax.jit(lambda key: _begin(config, problem, outer, key)).trace(key)
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(begin.out_info))
    if 2 * needed > memory.device_bytes():  # A step holds the old state and the new.
        raise memory.too_large("training these weights", 2 * needed, remedy(config))
    state, fixed = jax.device_get(begin.lower().compile()(key))
    weights, afresh = warm_start(merged(state.weights, fixed), origin, config.model.get("norm") == "running")
    moving, fixed = split(weights, set(named_arrays(fixed)))
    seen = {
        name: sorted({*old, *problem.classes.get(name, ())}) for name, old in origin.history["seen"].items()
    }
    record = Record(
        seen=seen,
        pretrained=origin.history["pretrained"],
        pretrained_revision=origin.history["pretrained_revision"],
        started_afresh=afresh,
        step=0,
        skipped_steps=0,
        elapsed_seconds=0.0,
        peak_memory_mb=0,
        best=[],
        data_digest=problem.digest,
        versions={},
        config=None,
    )
    return Progress(state._replace(weights=moving), fixed, [], record)


def resumed(
    config: ConfigDict, problem: Problem, outer: Outer, record: Record, checkpoint: Checkpoint | None
) -> Progress:
    """A run as its checkpoint has it. A process without the checkpoint gets zeros of the same shapes."""
    state, fixed = jax.eval_shape(lambda key: _begin(config, problem, outer, key), jax.random.key(0))
    state, best = state._replace(hyperparameters={}), [state.weights] * len(record["best"])
    if checkpoint:
        state, best = filled(state, checkpoint.arrays, "state/"), filled(best, checkpoint.arrays, "best/")
        fixed = filled(fixed, checkpoint.weights("state/weights/"))
    else:
        state, fixed, best = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), (state, fixed, best))
    return Progress(
        state._replace(hyperparameters=hyperparameters(outer, config.train.steps)), fixed, best, record
    )
