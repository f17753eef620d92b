"""Scores weights on numbered episodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from lapid_jax import memory
from lapid_jax.config import flatten
from lapid_jax.outer.base import AXIS
from lapid_jax.problems import Problem
from lapid_jax.run_settings import Machine
from lapid_jax.training import runtime
from lapid_jax.training.feed import Feed, tasks_at_once
from lapid_jax.weights import PyTree, Weights

_STREAMS = {"train": 0, "val": 1, "test": 2, "init": 3}


def stream_key(seed: int, purpose: str) -> jax.Array:
    """Independent randomness for each split, and for the initial weights."""
    return jax.random.fold_in(jax.random.key(seed), _STREAMS[purpose])


def remedy(config: ConfigDict, *more: str) -> str:
    """Names the run's settings that make a task large."""
    keys = (
        "data.image_size",
        "model.filters",
        "model.hidden",
        "episode.ways",
        "episode.shots",
        "episode.queries",
    )
    values = flatten(config)
    return f"lower {', '.join(key for key in (*keys, 'rule.steps', *more) if values.get(key))}"


class Scores(NamedTuple):
    """Arrays with a row for each episode."""

    by_step: np.ndarray
    references: np.ndarray
    diverged: np.ndarray


class Scorer:
    """Compiled once, then called with any weights."""

    def __init__(self, problem: Problem, config: ConfigDict, split: str, every_step: bool) -> None:
        self._problem, self._config, self._split, self._every_step = problem, config, split, every_step
        self._references = list(problem.references.values()) if every_step else []
        self._steps = config.rule.steps + problem.extra_steps + 1 if every_step else 1
        self._plans: dict[int, tuple[Feed, jax.stages.Compiled]] = {}
        self._pace = runtime.Pace()

    def _row(self, models: Weights, task: PyTree) -> jax.Array:
        """One episode's score at each step, its references, and whether it diverged."""
        problem = self._problem
        outputs = jax.lax.map(lambda weights: problem.outputs(weights, task, self._every_step), models).mean(
            0
        )
        by_step = jax.vmap(problem.score, (0, None))(outputs, task)
        diverged = ~(jnp.isfinite(outputs).all() & jnp.isfinite(by_step).all())
        return jnp.hstack([by_step, *(reference(task) for reference in self._references), diverged])

    def _compiled(self, feed: Feed, stacked: Weights) -> jax.stages.Compiled:
        def steps(models: Weights, staged: PyTree, first: jax.Array, count: jax.Array) -> jax.Array:
            def step(index: jax.Array, rows: jax.Array) -> jax.Array:
                batch = feed.batch(staged, first + index)
                return rows.at[index].set(batch.map(lambda task: self._row(models, task))[0])

            blank = jnp.zeros((feed.window, feed.at_once, self._steps + len(self._references) + 1))
            return jax.lax.all_gather(jax.lax.fori_loop(0, count, step, blank), AXIS, axis=1, tiled=True)

        return feed.compile(steps).lower(stacked, feed.stage(0), 0, 0).compile()

    def _plan(self, stacked: Weights) -> tuple[Feed, jax.stages.Compiled]:
        """With as many tasks at once as fit."""
        config, tasks, machine = self._config, self._problem.tasks[self._split], Machine.read(self._config)
        # As many images at once as training holds with a meta-graph, which evaluation does not need.
        room = max(config.train.meta_batch // self._problem.protocol.get("views", 1), 1)
        at_once, key = (
            machine.task_slice or tasks_at_once(tasks, room),
            stream_key(config.eval.seed, self._split),
        )
        while True:
            feed = Feed(tasks, key, jax.device_count() * at_once, at_once, machine.placement)
            program = self._compiled(feed, stacked)
            needed = memory.planned_bytes(program)
            if not runtime.largest(needed > memory.device_bytes()):
                return feed, program
            if machine.task_slice or at_once == 1:
                raise memory.too_large("scoring", needed, remedy(config, "eval.views", "train.task_slice"))
            at_once = max(at_once // 4, 1)

    def __call__(self, models: Sequence[Weights], episodes: int) -> Scores:
        """The first episodes' scores. Several models vote."""
        stacked = runtime.replicate(jax.tree.map(lambda *leaves: np.stack(leaves), *models))
        if len(models) not in self._plans:
            self._plans[len(models)] = self._plan(stacked)
        feed, program = self._plans[len(models)]
        total, done = math.ceil(episodes / feed.slots), 0
        rows: list[np.ndarray] = []
        quiet = None if runtime.is_leader() else True
        with tqdm(total=episodes, desc=self._split, unit="episode", leave=False, disable=quiet) as bar:
            while done < total:
                with self._pace.call(min(total - done, feed.steps_left(done))) as count:
                    scores = np.asarray(program(stacked, feed.stage(done), done, count))
                rows.extend(scores[:count].reshape(count * feed.slots, -1))
                done += count
                bar.update(min(len(rows), episodes) - bar.n)
        table = np.array(rows[:episodes], np.float64)
        return Scores(table[:, : self._steps], table[:, self._steps : -1], table[:, -1] > 0)
