"""The loop around the step: it validates, logs, saves and stops."""

import contextlib
import json
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from lapid_jax import run_folder
from lapid_jax.bucket import Folder
from lapid_jax.errors import Stopped, UserError
from lapid_jax.problems import Problem
from lapid_jax.run_folder import LogLine
from lapid_jax.run_settings import Schedule
from lapid_jax.training import checkpoints, journal, runtime
from lapid_jax.training.evaluation import ensemble_size
from lapid_jax.training.plan import Plan
from lapid_jax.training.progress import Progress
from lapid_jax.training.scoring import Scorer
from lapid_jax.training.step import MAX_STRAIN, TrainState
from lapid_jax.weights import merged

log = logging.getLogger(__name__)


class Interrupted(Stopped):
    """A signal stopped training, and the run was saved first."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(signal_number, f"stopped and saved at step {step}; the same command resumes")


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes SIGINT and SIGTERM for the loop to act on. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield received


def _summary(state: TrainState, metric: str, steps: int) -> LogLine:
    """The means since the last log line. Stops a run that has diverged, however short it is."""
    loss, score, good, skipped = np.asarray(state.tally).tolist()
    limit = MAX_STRAIN if int(state.step) < steps else min(MAX_STRAIN, max(steps // 2, 1))
    if int(state.strain) >= limit:
        raise UserError(
            f"training diverged: by step {int(state.step)} the loss or gradient kept coming out non-finite or huge. "
            "No such step reached the weights. Lower train.learning_rate or rule.learning_rate"
        )
    return {
        "loss": loss / good if good else None,
        metric: score / good if good else None,
        "skipped": int(skipped),
    }


def _validate(config: ConfigDict, problem: Problem, scorer: Scorer, progress: Progress) -> LogLine:
    moving = jax.tree.map(np.array, progress.state.weights)
    weights = merged(moving, progress.fixed)
    score = float(scorer([weights], config.eval.val_episodes).by_step.mean())
    known = score if math.isfinite(score) else None
    progress.consider(moving, known, problem.higher_is_better, ensemble_size(config, problem))
    watched = problem.watch(weights) if problem.watch and runtime.is_leader() else {}
    return {f"val_{problem.metric}": known, **watched}


def run(config: ConfigDict, folder: Folder, plan: Plan, progress: Progress) -> None:
    """Takes `progress` to the last step."""
    schedule, record, pace = Schedule.read(config), progress.record, runtime.Pace()
    problem, feed, fixed, take_steps, _ = plan
    validated = problem._replace(outputs=problem.validation_outputs or problem.outputs)
    scorer = Scorer(validated, config, "val", every_step=False)
    periods = (schedule.log_every, schedule.validate_every, schedule.checkpoint_every)
    saved_at = time.monotonic()
    clock_zero, step = saved_at - record["elapsed_seconds"], record["step"]
    quiet = None if runtime.is_leader() else True
    with (
        _deferred_signals() as signals,
        tqdm(initial=step, total=schedule.steps, desc="train", unit="step", disable=quiet) as bar,
    ):
        while True:
            if step < schedule.steps:
                room = min(schedule.steps - step, feed.steps_left(step), *(n - step % n for n in periods))
                with pace.call(room) as count:
                    progress.state = take_steps(progress.state, feed.stage(step), fixed, step + count)
                    step = record["step"] = int(progress.state.step)
            line = _summary(progress.state, problem.metric, schedule.steps)
            bar.set_postfix({name: value for name, value in line.items() if value}, refresh=False)
            bar.update(step - bar.n)
            last = step == schedule.steps
            logs, validates, saves = (last or step % period == 0 for period in periods)
            if validates:
                line |= _validate(config, problem, scorer, progress)
            if logs or validates:
                progress.close_tally(line["skipped"])
            record["elapsed_seconds"] = round(time.monotonic() - clock_zero, 3)
            record["peak_memory_mb"] = max(record["peak_memory_mb"], runtime.peak_memory_mb())
            stop = runtime.largest(signals[0] if signals else 0)
            overdue = time.monotonic() - saved_at >= schedule.checkpoint_seconds
            with runtime.together():
                if runtime.is_leader() and (logs or validates):
                    line = {"step": step, "elapsed_seconds": record["elapsed_seconds"], **line}
                    journal.append(folder.path, line)
                    if bar.disable:
                        log.info("%s", json.dumps({k: v and round(v, 4) for k, v in line.items()}))
                if runtime.is_leader() and (saves or stop or overdue):
                    checkpoints.save(folder.path / run_folder.CHECKPOINTS, step, progress.checkpoint())
                    folder.send(now=bool(stop or overdue or last))
                    saved_at = time.monotonic()
            if stop:
                raise Interrupted(stop, step)
            if last:
                return
