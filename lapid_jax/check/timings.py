"""The time of a training step, with each choice that depends on the hardware changed in turn."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

from lapid_jax import backend
from lapid_jax.check.answers import Finding
from lapid_jax.config import load_config
from lapid_jax.memory import TooLarge
from lapid_jax.run_settings import Machine
from lapid_jax.settings import Values
from lapid_jax.training import plan, runtime, session
from lapid_jax.training.progress import Progress

_TASKS = {"data.channels": 3, "episode.shots": 5, "episode.queries": 15, "rule.learning_rate": 0.01}
_TINY = {"model.filters": 4, "model.adapt": "head/*", "rule.steps": 1}


class _Way(NamedTuple):
    changes: Values
    backend: backend.Backend


def _ways(usual: plan.Plan) -> dict[str, _Way]:
    current, computed = backend.current(), usual.computed
    others: dict[str, list[str | int]] = {
        "model.convolution": ["lax", "matmul"],
        "train.task_slice": [1, usual.feed.slots // jax.device_count()],
        "rule.remat": ["always", "never"],
        "precision": list(backend.PRECISIONS.get(jax.default_backend(), ())),
    }
    ways = {
        f"{key}={value}": _Way({key: value}, current)
        for key, values in others.items()
        for value in values
        if value != computed[key]
    }
    layout = "layout: images and channels " + ("apart" if current.merges_axes else "merged")
    return ways | {layout: _Way({}, current._replace(merges_axes=not current.merges_axes))}


def timings(quick: bool) -> Finding:
    """Of second-order LA-PID on Conv-4, with two 5-way 5-shot tasks for each device."""
    size = 16 if quick else 32 if jax.default_backend() == "cpu" else 84
    shape = _TASKS | {"data.image_size": size, "train.meta_batch": 2 * jax.device_count()}

    def compiled(way: _Way) -> tuple[plan.Plan, Progress] | None:
        config = load_config("glyphs", {**shape, **(_TINY if quick else {}), **way.changes})
        with backend.using(way.backend), runtime.computing(Machine.read(config)):
            problem, progress = session.build(config, "", None)
            try:
                return plan.fitting_plan(config, problem, progress), progress
            except TooLarge:
                return None

    if not (usual := compiled(_Way({}, backend.current()))):
        return {"passed": False, "error": "the usual step does not fit in memory"}
    ways = dict(list(_ways(usual[0]).items())[: 1 if quick else None])
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # Nothing is timed until all are compiled.
        programs = {"usual": usual} | dict(zip(ways, pool.map(compiled, ways.values()), strict=True))
    milliseconds = {
        name: made and round(1000 * plan.step_seconds(*made), 2) for name, made in programs.items()
    }
    return {"passed": True, "image_size": size, "usual": usual[0].computed, "step_ms": milliseconds}
