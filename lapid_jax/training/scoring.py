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
        tasks, machine = problem.tasks[split], Machine.read(config)
        # As many images at once as training holds with a meta-graph, which evaluation does not need.
        room = max(config.train.meta_batch // problem.protocol.get("views", 1), 1)
        at_once = machine.task_slice or tasks_at_once(tasks, room)
        self._per_step = jax.device_count() * at_once
        key = stream_key(config.eval.seed, split)
        self._feed = feed = Feed(tasks, key, self._per_step, at_once, machine.placement)
        self._split, self._pace = split, runtime.Pace()
        references = list(problem.references.values()) if every_step else []
        self._references = len(references)
        columns = (config.rule.steps + problem.extra_steps + 1 if every_step else 1) + len(references) + 1

        def score(models: Weights, task: PyTree) -> jax.Array:
            outputs = jax.lax.map(lambda weights: problem.outputs(weights, task, every_step), models).mean(0)
            by_step = jax.vmap(problem.score, (0, None))(outputs, task)
            diverged = ~(jnp.isfinite(outputs).all() & jnp.isfinite(by_step).all())
            return jnp.hstack([by_step, *(reference(task) for reference in references), diverged])

        def steps(models: Weights, staged: PyTree, first: jax.Array, count: jax.Array) -> jax.Array:
            def step(index: jax.Array, scores: jax.Array) -> jax.Array:
                batch = feed.batch(staged, first + index)
                return scores.at[index].set(batch.map(lambda task: score(models, task))[0])

            scores = jax.lax.fori_loop(0, count, step, jnp.zeros((feed.window, at_once, columns)))
            return jax.lax.all_gather(scores, AXIS, axis=1, tiled=True)

        self._steps, self._remedy = feed.compile(steps), remedy(config, "eval.views", "train.task_slice")
        self._programs: dict[int, jax.stages.Compiled] = {}

    def _program(self, stacked: Weights, voters: int) -> jax.stages.Compiled:
        if voters not in self._programs:
            program = self._steps.lower(stacked, self._feed.stage(0), 0, 0).compile()
            if runtime.largest((needed := memory.planned_bytes(program)) > memory.device_bytes()):
                raise memory.too_large("scoring", needed, self._remedy)
            self._programs[voters] = program
        return self._programs[voters]

    def __call__(self, models: Sequence[Weights], episodes: int) -> Scores:
        """The first episodes' scores. Several models vote."""
        stacked = runtime.replicate(jax.tree.map(lambda *leaves: np.stack(leaves), *models))
        program = self._program(stacked, len(models))
        total, done = math.ceil(episodes / self._per_step), 0
        rows: list[np.ndarray] = []
        quiet = None if runtime.is_leader() else True
        with tqdm(total=episodes, desc=self._split, unit="episode", leave=False, disable=quiet) as bar:
            while done < total:
                with self._pace.call(min(total - done, self._feed.steps_left(done))) as count:
                    scores = np.asarray(program(stacked, self._feed.stage(done), done, count))
                rows.extend(scores[:count].reshape(count * self._per_step, -1))
                done += count
                bar.update(min(len(rows), episodes) - bar.n)
        table = np.array(rows[:episodes], np.float64)
        steps = table.shape[1] - self._references - 1
        return Scores(table[:, :steps], table[:, steps:-1], table[:, -1] > 0)
