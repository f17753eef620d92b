"""Compiles work in a form that fits in memory, or refuses it before it starts."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from lapid_jax import estimators, memory
from lapid_jax.config import override
from lapid_jax.outer.base import Outer
from lapid_jax.outer.descent import Descent
from lapid_jax.outer.estimation import ESTIMATORS, MetaGradient
from lapid_jax.outer.trust_region import PolicySearch, TrustRegion
from lapid_jax.problems import Problem
from lapid_jax.run_settings import Machine
from lapid_jax.training import runtime
from lapid_jax.training.evaluation import build_problem
from lapid_jax.training.feed import Feed
from lapid_jax.training.progress import Progress
from lapid_jax.training.scoring import remedy, stream_key
from lapid_jax.training.step import TrainState, compile_steps
from lapid_jax.weights import PyTree, Weights

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """The compiled steps, and what they were compiled for."""

    problem: Problem
    feed: Feed
    fixed: Weights
    """The fixed weights, on the devices."""
    take_steps: Callable[[TrainState, PyTree, Weights, int], TrainState]


def outer_optimizer(config: ConfigDict, problem: Problem) -> Outer:
    """TRPO for a loss that comes from rollouts, and descent for any other."""
    if isinstance(problem.loss, PolicySearch):
        return TrustRegion.read(config).on(problem.loss)
    estimator = ESTIMATORS.build(config) if "estimator" in config else estimators.exact()
    return Descent.read(config).on(MetaGradient(problem.loss, estimator, problem.unroll, config.seed))


def _thriftier(config: ConfigDict, problem: Problem, progress: Progress) -> Iterator[tuple[Problem, Feed]]:
    """The fastest way to take the steps, then ways that take less memory where the config leaves the choice."""
    machine, key = Machine.read(config), stream_key(config.seed, "train")

    def feed(task_slice: int) -> Feed:
        return Feed(problem.tasks["train"], key, config.train.meta_batch, task_slice, machine.placement)

    last = feed(machine.task_slice)
    yield problem, last
    while not machine.task_slice and last.at_once > 1:
        last = feed(max(last.at_once // 4, 1))
        log.info("taking %d task(s) at a time, to fit in memory", last.at_once)
        yield problem, last
    if config.rule.get("remat") == "auto" and not problem.recomputes:
        log.info("recomputing the inner steps, to fit in memory")
        yield (
            build_problem(override(config, {"rule.remat": "always"}), progress.record, ("train", "val")),
            last,
        )


def plan(config: ConfigDict, problem: Problem, progress: Progress) -> Plan:
    """The first way that fits on every process, by the compiler's own account."""
    fixed, step = runtime.replicate(progress.fixed), progress.record["step"]
    for candidate, feed in _thriftier(config, problem, progress):
        steps = compile_steps(outer_optimizer(config, candidate), feed)
        program = steps.lower(progress.state, feed.stage(step), fixed, step).compile()
        needed = memory.planned_bytes(program)
        if not runtime.largest(needed > memory.device_bytes()):
            return Plan(candidate, feed, fixed, program)
    shared = jax.local_device_count() > 1 and not jax.local_devices()[0].memory_stats()
    advice = remedy(config, "train.meta_batch", "train.task_slice", "train.batch_size", "train.ways")
    raise memory.too_large(
        "a training step", needed, advice + (", or set JAX_NUM_CPU_DEVICES=1" if shared else "")
    )
