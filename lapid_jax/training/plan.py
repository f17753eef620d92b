"""Compiles the steps in a form that fits in memory and is fast, or refuses them before they start."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from lapid_jax import backend, estimators, memory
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

# Timing another way costs a compilation, so a run tries them only if it will take this many times as long.
_WORTH_MEASURING = 10
_TIMED_SECONDS = 0.5

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """The compiled steps, and what they were compiled for."""

    problem: Problem
    feed: Feed
    fixed: Weights
    """The fixed weights, on the devices."""
    take_steps: Callable[[TrainState, PyTree, Weights, int], TrainState]
    computed: dict[str, str | int]
    """What came of each setting that may be `auto`."""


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


def _computed(config: ConfigDict, problem: Problem, feed: Feed) -> dict[str, str | int]:
    computed: dict[str, str | int] = {
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "precision": backend.precision_on(jax.default_backend(), config.precision),
        "train.task_slice": feed.at_once,
    }
    if convolution := config.model.get("convolution"):
        computed["model.convolution"] = (
            backend.current().convolution if convolution == "auto" else convolution
        )
    if remat := config.rule.get("remat"):
        computed["rule.remat"] = "always" if problem.recomputes or remat == "always" else "never"
    return computed


def fitting_plan(config: ConfigDict, problem: Problem, progress: Progress) -> Plan:
    """The first way that fits on every process, by the compiler's own account."""
    fixed, step = runtime.replicate(progress.fixed), progress.record["step"]
    for candidate, feed in _thriftier(config, problem, progress):
        steps = compile_steps(outer_optimizer(config, candidate), feed)
        program = steps.lower(progress.state, feed.stage(step), fixed, step).compile()
        needed = memory.planned_bytes(program)
        if not runtime.largest(needed > memory.device_bytes()):
            return Plan(candidate, feed, fixed, program, _computed(config, candidate, feed))
    shared = jax.local_device_count() > 1 and jax.default_backend() == "cpu"
    advice = remedy(config, "train.meta_batch", "train.task_slice", "train.batch_size", "train.ways")
    raise memory.too_large(
        "a training step", needed, advice + (", or set JAX_NUM_CPU_DEVICES=1" if shared else "")
    )


def _agreed(seconds: float) -> float:
    """The slowest process's time, so that all make the same choice."""
    return runtime.largest(min(math.ceil(seconds * 1e6), 2**31 - 1)) / 1e6


def step_seconds(planned: Plan, progress: Progress) -> float:
    """The time of a step, taken on copies of the state."""
    step = progress.record["step"]

    def timed(count: int) -> float:
        state = jax.block_until_ready(jax.tree.map(jnp.copy, progress.state))
        staged, started = planned.feed.stage(step), time.perf_counter()
        reached = int(planned.take_steps(state, staged, planned.fixed, step + count).step)
        return _agreed((time.perf_counter() - started) / max(reached - step, 1))

    timed(1)  # The first call loads kernels.
    return timed(min(math.ceil(_TIMED_SECONDS / timed(1)), planned.feed.steps_left(step)))


def _other_ways(config: ConfigDict, first: Plan) -> Iterator[dict[str, str | int]]:
    """Each changes one of the choices that the config leaves open."""
    if (
        not config.train.task_slice
        and first.feed.at_once > 1
        and first.problem.tasks["train"].store is not None
    ):
        yield {"train.task_slice": 1}
    if config.model.get("convolution") == "auto":
        yield {"model.convolution": "matmul" if first.computed["model.convolution"] == "lax" else "lax"}
    if config.rule.get("remat") == "auto" and first.problem.recomputes:
        yield {"rule.remat": "never"}


def _note_idle_devices(tasks: int) -> None:
    devices = jax.device_count()
    each = math.ceil(tasks / devices)
    if (idle := devices - math.ceil(tasks / each)) and runtime.is_leader():
        log.warning(
            "%d of %d devices are idle with train.meta_batch=%d; --config.train.meta_batch=%d would use them all",
            idle,
            devices,
            tasks,
            each * devices,
        )


def plan(config: ConfigDict, problem: Problem, progress: Progress) -> Plan:
    """`fitting_plan`, or for a long run on an accelerator the fastest way that it has timed."""
    _note_idle_devices(config.train.meta_batch)
    started = time.perf_counter()
    best = fitting_plan(config, problem, progress)
    if not backend.current().measures or not (ways := list(_other_ways(config, best))):
        return best
    compiling, fastest = _agreed(time.perf_counter() - started), step_seconds(best, progress)
    if fastest * (config.train.steps - progress.record["step"]) < _WORTH_MEASURING * compiling:
        return best
    for changes in ways:
        other = override(config, changes)
        try:
            tried = fitting_plan(other, build_problem(other, progress.record, ("train", "val")), progress)
        except memory.TooLarge:
            continue
        seconds = step_seconds(tried, progress)
        log.info("a step takes %.1f ms, and with %s %.1f ms", 1000 * fastest, changes, 1000 * seconds)
        if seconds < fastest:
            best, fastest, config = tried, seconds, other
    return best
