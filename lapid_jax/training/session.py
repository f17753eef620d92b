"""Trains a config in a run folder: resolve, build, run, score."""

import contextlib
import logging
from pathlib import Path

import jax
from ml_collections import ConfigDict

from lapid_jax import run_folder
from lapid_jax.bucket import Folder, opened
from lapid_jax.config import differences
from lapid_jax.data.sources import check_source
from lapid_jax.errors import UserError, some
from lapid_jax.problems import Problem
from lapid_jax.records import Results
from lapid_jax.run_settings import Machine
from lapid_jax.training import checkpoints, journal, loop, runtime
from lapid_jax.training.evaluation import build_problem, resolved, score_run
from lapid_jax.training.plan import outer_optimizer, plan
from lapid_jax.training.progress import Progress, fresh, resumed
from lapid_jax.training.trained import best_of, load_checkpoint
from lapid_jax.training.warm_start import load_origin
from lapid_jax.weights import merged

log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: str | Path) -> Results:
    """Trains, picks the model that is best on validation classes, and returns its test results.

    Called again with the same config and folder, it resumes; with more `train.steps`, it goes on.

    Args:
        config: From `lapid_jax.config.load_config`.
        workdir: The run folder, on this machine or in `gs://`.

    Returns:
        The content of `results.json`.

    Raises:
        UserError: If the settings or the data are wrong, the folder holds another run, or training diverges.
        Interrupted: If a signal stopped it, once the run is saved.
    """
    config = resolved(config)
    runtime.start(config.train.meta_batch)
    _check_agreement(config, workdir)
    with runtime.computing(Machine.read(config)), contextlib.ExitStack() as stack:
        folder, checkpoint = Folder(Path(workdir)), None
        with runtime.together():
            if runtime.is_leader():
                folder = stack.enter_context(opened(workdir))
                checkpoint = _lock(folder.path, config, stack)
        problem, progress = build(config, folder.name, checkpoint)
        trained = progress.record["step"] == config.train.steps and bool(progress.best)
        if trained and (stored := runtime.json_from_leader(lambda: _finished(folder.path, config))):
            log.info("%s is finished already", folder.name)
            return stored
        if not trained and runtime.is_leader():
            log.info("training in %s; the first step waits for the compiler", folder.name)
        planned = None if trained else plan(config, problem, progress)
        with runtime.together():
            if runtime.is_leader():
                _rewind(folder.path, config, progress.record["step"] if checkpoint else -1, trained)
                folder.claim()  # Only now, so that a job that is refused disturbs no other.
                folder.send()
        if planned:
            progress.record["config"], progress.record["versions"] = (
                run_folder.stored_form(config),
                runtime.versions(),
            )
            progress.record["computed"] = planned.computed
            loop.run(config, folder, planned, progress)
            problem = planned.problem
        best = merged(progress.best[0], progress.fixed)
        results = score_run(config, problem, best_of(config, progress.checkpoint()), best)
        if runtime.is_leader():
            run_folder.write_inspection(folder.path, problem.inspect(best))
            run_folder.write_json(folder.path / run_folder.RESULTS, results)
            folder.send()
        return results


def _check_agreement(config: ConfigDict, workdir: str | Path) -> None:
    """Stops processes that were given different runs, or of which the first is not the one that holds the run."""
    if jax.process_count() == 1:
        return
    stored = checkpoints.newest_first(Path(workdir, run_folder.CHECKPOINTS))
    name, step = str(workdir), int(stored[0].name) if stored else -1
    first_name, first_step, first_config = runtime.json_from_leader(
        lambda: (name, step, run_folder.stored_form(config))
    )
    with runtime.together():
        me = f"process {jax.process_index()}"
        if name != first_name:
            raise UserError(f"{me} was given the run folder {name}, and the first process {first_name}")
        if changed := differences(run_folder.from_stored_form(first_config, Path(name)), config):
            raise UserError(f"{me} and the first process were given different {some(changed)}")
        if step > first_step:
            raise UserError(
                f"{me} has {name} at step {step}, which the first process's host lacks; "
                "copy it there, or keep the run on a shared file system or in gs://"
            )


def _lock(path: Path, config: ConfigDict, stack: contextlib.ExitStack) -> checkpoints.Checkpoint | None:
    """Locks the folder, and gives its newest good checkpoint. It starts afresh only where that loses little."""
    run_folder.check_compatible(path, config)
    check_source(config, path)
    stack.enter_context(run_folder.locked(path))
    run_folder.check_compatible(path, config)  # Another process may have got there in between.
    checkpoint = load_checkpoint(path)
    stored = checkpoints.newest_first(path / run_folder.CHECKPOINTS)
    if not checkpoint and ((path / run_folder.RESULTS).exists() or len(stored) > 1):
        raise UserError(f"{path} holds a run but no readable checkpoint; choose another --workdir")
    return checkpoint


def build(
    config: ConfigDict, folder: str, checkpoint: checkpoints.Checkpoint | None
) -> tuple[Problem, Progress]:
    """The problem, and the leader's checkpoint or else a fresh start, on every process."""
    record = runtime.json_from_leader(lambda: checkpoint.record if checkpoint else None)
    with runtime.together():
        if record:
            problem = build_problem(config, record, ("train", "val"))
            if record["data_digest"] != problem.digest:
                raise UserError(
                    f"the data has changed since {folder} was trained on it; choose another --workdir"
                )
            progress = resumed(config, problem, outer_optimizer(config, problem), record, checkpoint)
            log.info("%s is at step %d", folder, record["step"])
        else:
            origin = load_origin(config)
            problem = build_problem(config, origin.history, ("train", "val"))
            progress = fresh(config, problem, outer_optimizer(config, problem), origin)
    state, progress.fixed, progress.best = runtime.from_leader(
        (progress.state, progress.fixed, progress.best)
    )
    progress.state = runtime.replicate(state)
    return problem, progress


def _rewind(folder: Path, config: ConfigDict, step: int, trained: bool) -> None:
    """Brings the folder back to the step that training goes on from."""
    (folder / run_folder.RESULTS).unlink(missing_ok=True)
    run_folder.write_json(folder / run_folder.CONFIG, run_folder.stored_form(config))
    checkpoints.set_aside_after(folder / run_folder.CHECKPOINTS, step)
    journal.rewind(folder, step)
    if not trained:
        for stale in (folder / run_folder.EVALUATIONS).glob("*.json"):
            steps = (run_folder.json_or_none(stale) or {}).get("trained_steps", step)
            stale.rename(stale.with_suffix(f".json.step{steps}"))


def _finished(folder: Path, config: ConfigDict) -> Results | None:
    """The stored results, unless they or the inspection must be made again."""
    if not (folder / run_folder.RESULTS).exists():
        return None
    try:
        run_folder.read_inspection(folder)
        return run_folder.read_results(folder / run_folder.RESULTS, config)[0]
    except UserError as error:
        log.warning("%s; scoring the run again", error)
        return None
