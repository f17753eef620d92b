"""Scores weights on numbered episodes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from lapid_jax.problems import Problem, Weights
from lapid_jax.training import runtime
from lapid_jax.training.feed import Feed, tasks_at_once

_STREAMS = {"train": 0, "val": 1, "test": 2, "init": 3}


def stream_key(seed: int, purpose: str) -> jax.Array:
    """Independent randomness for each split, and for the initial weights."""
    return jax.random.fold_in(jax.random.key(seed), _STREAMS[purpose])


class Scorer:
    """Compiled once, then called with any weights."""

    def __init__(self, problem: Problem, config: ConfigDict, split: str, every_step: bool) -> None:
        tasks = problem.tasks[split]
        # As many images at once as training holds with a meta-graph, which evaluation does not need.
        room = max(config.train.meta_batch // config.eval.views, 1)
        at_once = config.train.task_slice or tasks_at_once(tasks, room)
        self._per_step = jax.device_count() * at_once
        self._feed = feed = Feed(
            tasks, stream_key(config.eval.seed, split), self._per_step, at_once, config.data.placement
        )
        self._split, self._pace = split, runtime.Pace()
        references = list(problem.references.values()) if every_step else []
        columns = (config.rule.steps + problem.extra_steps + 1 if every_step else 1) + len(references)

        def score(models: Any, task: Any) -> jax.Array:
            outputs = jax.lax.map(lambda weights: problem.outputs(weights, task, every_step), models).mean(0)
            by_step = jax.vmap(problem.score, (0, None))(outputs, task)
            return jnp.hstack([by_step, *(reference(task) for reference in references)])

        def steps(models: Any, staged: Any, first: jax.Array, count: jax.Array) -> jax.Array:
            def step(index: jax.Array, scores: jax.Array) -> jax.Array:
                batch = feed.batch(staged, first + index)
                return scores.at[index].set(batch.map(lambda task: score(models, task))[0])

            scores = jax.lax.fori_loop(0, count, step, jnp.zeros((feed.window, at_once, columns)))
            return jax.lax.all_gather(scores, runtime.AXIS, axis=1, tiled=True)

        self._steps = feed.compile(steps)

    def __call__(self, models: Sequence[Weights], episodes: int) -> np.ndarray:
        """A row for each episode: the score at each step, then the references. Several models vote."""
        stacked = runtime.replicate(jax.tree.map(lambda *leaves: np.stack(leaves), *models))
        total, done = math.ceil(episodes / self._per_step), 0
        rows: list[np.ndarray] = []
        quiet = None if runtime.is_leader() else True
        with tqdm(total=episodes, desc=self._split, unit="episode", leave=False, disable=quiet) as bar:
            while done < total:
                with self._pace.call(min(total - done, self._feed.steps_left(done))) as count:
                    scores = np.asarray(self._steps(stacked, self._feed.stage(done), done, count))
                rows.extend(scores[:count].reshape(count * self._per_step, -1))
                done += count
                bar.update(min(len(rows), episodes) - bar.n)
        return np.array(rows[:episodes], np.float64)
