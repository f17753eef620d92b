"""Trains a config in a run folder, resuming if it has begun."""

import contextlib
import dataclasses
import json
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from lapid_jax import run_folder
from lapid_jax.config import override
from lapid_jax.errors import UserError
from lapid_jax.files import absolute
from lapid_jax.problems import Problem, Weights, check_extra
from lapid_jax.problems.base import PolicySearch
from lapid_jax.training import checkpoints, journal, runtime
from lapid_jax.training.evaluation import ensemble_size, make_problem, score_run
from lapid_jax.training.feed import Feed
from lapid_jax.training.scoring import Scorer, stream_key
from lapid_jax.training.step import (
    MAX_STRAIN,
    Outer,
    TrainState,
    compile_steps,
    gradient_outer,
    initial_state,
)
from lapid_jax.training.trained import Trained
from lapid_jax.training.trust_region import trust_region_outer
from lapid_jax.training.warm_start import load_origin, warm_start

log = logging.getLogger(__name__)


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved first."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"stopped and saved at step {step}; the same command resumes")
        self.signal_number = signal_number


@dataclasses.dataclass
class _Progress:
    """All that a checkpoint holds."""

    state: TrainState
    best: list[Weights]
    record: dict[str, Any]

    def checkpoint(self) -> checkpoints.Checkpoint:
        tree = {"state": jax.device_get(self.state), "best": self.best}
        return checkpoints.Checkpoint(checkpoints.named_arrays(tree), self.record)

    def consider(self, weights: Weights, score: float, sign: int, keep: int) -> None:
        """Keeps the weights if they are among the best. A tie goes to the later model."""
        entry = {"step": self.record["step"], "score": score if math.isfinite(score) else None}
        entries = [(entry, weights), *zip(self.record["best"], self.best, strict=True)]
        entries.sort(key=lambda pair: math.inf if pair[0]["score"] is None else -sign * pair[0]["score"])
        self.record["best"], self.best = map(list, zip(*entries[:keep], strict=True))


def train(config: ConfigDict, workdir: str | Path) -> dict[str, Any]:
    """Trains, picks the model that is best on validation classes, and returns its test results.

    Called again with the same config and folder, it resumes; with more `train.steps`, it goes on.

    Args:
        config: From `lapid_jax.config.load_config`.
        workdir: The run folder.

    Returns:
        The content of `results.json`.

    Raises:
        UserError: If the settings or the data are wrong, the folder holds another run, or training diverges.
        Interrupted: If a signal stopped it, once the run is saved.
    """
    config, folder = override(config), Path(workdir)
    data = config.data
    data.path = absolute(data.path)
    if data.name == "folder" and data.path and folder.resolve().is_relative_to(Path(data.path).resolve()):
        raise UserError(f"{folder} is inside data.path, where it would be a class; choose another --workdir")
    check_extra(config)
    runtime.start(config.train.meta_batch)
    with contextlib.ExitStack() as stack:
        stack.enter_context(runtime.precision(config.precision))
        with runtime.together():
            checkpoint = None
            if runtime.is_leader():
                run_folder.check_compatible(folder, config)
                stack.enter_context(run_folder.locked(folder))
                run_folder.check_compatible(folder, config)  # Another process may have got there in between.
                checkpoint = _resume_point(folder)
        problem, outer, progress = _begin(config, folder, checkpoint)
        done = progress.record["step"] == config.train.steps and bool(progress.best)
        if runtime.from_leader(np.bool_(done and (folder / run_folder.RESULTS).exists())):
            log.info("%s is finished already", folder)
            return runtime.json_from_leader(lambda: run_folder.read_json(folder / run_folder.RESULTS))
        with runtime.together():
            if runtime.is_leader():
                (folder / run_folder.RESULTS).unlink(missing_ok=True)
                for stale in (folder / run_folder.EVALUATIONS).glob("*.json") if not done else ():
                    stale.rename(
                        stale.with_suffix(f".json.step{run_folder.read_json(stale)['trained_steps']}")
                    )
                run_folder.write_json(folder / run_folder.CONFIG, run_folder.stored_form(config))
                resumed = progress.record["step"] if checkpoint else -1
                checkpoints.set_aside_after(folder / run_folder.CHECKPOINTS, resumed)
                journal.rewind(folder, resumed)
        if not done:
            if runtime.is_leader():
                log.info("training in %s; the first step waits for the compiler", folder)
            _run(config, folder, problem, outer, progress)
        results = score_run(config, Trained(config, *progress.checkpoint()), progress.best[0])
        if runtime.is_leader():
            run_folder.write_inspection(folder, problem.inspect(progress.best[0]))
            run_folder.write_json(folder / run_folder.RESULTS, results)
        return results


def _resume_point(folder: Path) -> checkpoints.Checkpoint | None:
    """The newest good checkpoint. Starting afresh is allowed only where it costs one checkpoint's work."""
    stored = folder / run_folder.CHECKPOINTS
    checkpoint = checkpoints.load_newest(stored)
    if not checkpoint and (
        (folder / run_folder.RESULTS).exists() or len(checkpoints.newest_first(stored)) > 1
    ):
        raise UserError(f"{folder} holds a run but no readable checkpoint; choose another --workdir")
    return checkpoint


def outer_optimizer(problem: Problem, settings: ConfigDict) -> Outer:
    """TRPO for a loss that comes from rollouts, and AdamW for any other."""
    if isinstance(problem.loss, PolicySearch):
        return trust_region_outer(problem.loss, settings)
    return gradient_outer(problem.loss, settings)


def _begin(
    config: ConfigDict, folder: Path, checkpoint: checkpoints.Checkpoint | None
) -> tuple[Problem, Outer, _Progress]:
    """The problem, and the leader's checkpoint or else a fresh start, on every process."""
    record = runtime.json_from_leader(lambda: checkpoint and checkpoint.record)
    with runtime.together():
        origin = None if record else load_origin(config)
        history = origin.history if origin else record
        # Validation only ranks checkpoints, which one view does as well as several.
        problem = make_problem(
            override(config, {"eval.views": 1}), history, ("train", "val", config.eval.split)
        )
        if record and record["data_digest"] != problem.digest:
            raise UserError(
                f"the data has changed since {folder} was trained on it; choose another --workdir"
            )
        outer = outer_optimizer(problem, config.train)
        begin = jax.jit(lambda key: initial_state(problem.init(key), outer))
        if origin:
            state, best = jax.device_get(begin(stream_key(config.seed, "init"))), []
            state = state._replace(weights=warm_start(state.weights, origin))
            record = history | {"step": 0, "elapsed_seconds": 0.0, "best": [], "data_digest": problem.digest}
            record["seen"] = {
                split: sorted({*names, *problem.classes.get(split, ())})
                for split, names in history["seen"].items()
            }
        else:
            like = jax.eval_shape(begin, jax.random.key(0))
            tree = {"state": like, "best": [like.weights] * len(record["best"])}
            blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), tree)
            tree = checkpoints.filled(tree, checkpoint.arrays) if checkpoint else blank
            state, best = tree["state"], tree["best"]
            log.info("%s is at step %d", folder, record["step"])
    state, best = runtime.from_leader((state, best))
    return problem, outer, _Progress(runtime.replicate(state), best, record)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes SIGINT and SIGTERM for the loop to act on. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield received


def _run(config: ConfigDict, folder: Path, problem: Problem, outer: Outer, progress: _Progress) -> None:
    settings, record = config.train, progress.record
    key = stream_key(config.seed, "train")
    feed = Feed(problem.tasks["train"], key, settings.meta_batch, settings.task_slice, config.data.placement)
    take_steps, pace = compile_steps(outer, feed), runtime.Pace()
    validate = Scorer(problem, config, "val", every_step=False)
    periods = (settings.log_every, settings.validate_every, settings.checkpoint_every)
    saved_at = time.monotonic()
    clock_zero = saved_at - record["elapsed_seconds"]
    step = record["step"]
    quiet = None if runtime.is_leader() else True
    with (
        _deferred_signals() as signals,
        tqdm(initial=step, total=settings.steps, desc="train", unit="step", disable=quiet) as bar,
    ):
        while True:
            if step < settings.steps:
                room = min(settings.steps - step, feed.steps_left(step), *(n - step % n for n in periods))
                with pace.call(room) as count:
                    progress.state = take_steps(progress.state, feed.stage(step), step + count)
                    step = record["step"] = int(progress.state.step)
            line = _summary(progress.state, problem.metric, settings.steps)
            bar.set_postfix({k: v for k, v in line.items() if v}, refresh=False)
            bar.update(step - bar.n)
            last = step == settings.steps
            if last or step % settings.validate_every == 0:
                weights = jax.tree.map(np.array, progress.state.weights)
                score = float(validate([weights], config.eval.val_episodes).mean())
                progress.consider(
                    weights, score, 1 if problem.higher_is_better else -1, ensemble_size(config)
                )
                line[f"val_{problem.metric}"] = score if math.isfinite(score) else None
                line |= problem.watch(weights) if problem.watch and runtime.is_leader() else {}
            record["elapsed_seconds"] = round(time.monotonic() - clock_zero, 3)
            record["peak_memory_mb"] = max(record.get("peak_memory_mb", 0), runtime.peak_memory_mb())
            logs = last or any(step % n == 0 for n in periods[:2])
            if logs:
                progress.state = progress.state._replace(
                    tally=runtime.replicate(np.zeros_like(progress.state.tally))
                )
            stop = runtime.largest(signals[0] if signals else 0)
            overdue = time.monotonic() - saved_at >= settings.checkpoint_seconds
            with runtime.together():
                if runtime.is_leader() and logs:
                    line = {"step": step, "elapsed_seconds": record["elapsed_seconds"], **line}
                    journal.append(folder, line)
                    if bar.disable:
                        log.info("%s", json.dumps({k: v and round(v, 4) for k, v in line.items()}))
                if runtime.is_leader() and (last or stop or overdue or step % settings.checkpoint_every == 0):
                    checkpoints.save(folder / run_folder.CHECKPOINTS, step, progress.checkpoint())
                    saved_at = time.monotonic()
            if stop:
                raise Interrupted(stop, step)
            if last:
                return


def _summary(state: TrainState, metric: str, steps: int) -> dict[str, Any]:
    """The means since the last log line. Stops a run that has diverged, however short it is."""
    loss, score, good, skipped = np.asarray(state.tally).tolist()
    if int(state.strain) >= (MAX_STRAIN if int(state.step) < steps else max(min(MAX_STRAIN, steps // 2), 1)):
        raise UserError(
            f"training diverged: by step {int(state.step)} the loss or gradient kept coming out non-finite or huge. "
            "No such step reached the weights. Lower train.learning_rate or rule.learning_rate"
        )
    return {
        "loss": loss / good if good else None,
        metric: score / good if good else None,
        "skipped": int(skipped),
    }
