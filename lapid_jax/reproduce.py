"""Runs the cells of one of the papers' tables, each in a process of its own, and reports them."""

import logging
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from lapid_jax import run_folder
from lapid_jax.config import differences, load_config, override
from lapid_jax.data.sources import check_source
from lapid_jax.errors import Stopped, UserError, some, unknown
from lapid_jax.files import absolute, local
from lapid_jax.papers import QUOTED_ONLY, TABLES, Cell
from lapid_jax.report import report
from lapid_jax.settings import Values

_QUICK = {
    "data.name": "glyphs",
    "data.image_size": 16,
    "model.filters": 2,
    "episode.queries": 2,
    "train.steps": 2,
    "train.meta_batch": 2,
    "eval.episodes": 4,
    "eval.val_episodes": 2,
}

log = logging.getLogger(__name__)


class Options(NamedTuple):
    """What applies to every job."""

    workdir: Path
    data_paths: Mapping[str, str] = {}
    seeds: int = 1
    presets: Sequence[str] = ()
    changes: Mapping[str, object] = {}
    only: Sequence[str] = ()
    quick: bool = False


class Job(NamedTuple):
    """One `lapid` command, and the file that it ends by writing."""

    arguments: tuple[str, ...]
    folder: Path
    result: Path
    trains: ConfigDict
    """The config of the run in `folder`."""
    needs: Path | None = None
    """The folder of the run that this one starts from."""

    def finished(self) -> bool:
        """Whether its result is there, from a run with these settings."""
        return self.result.exists() and not differences(self.trains, run_folder.read_config(self.folder))


def _flags(presets: Sequence[str], changes: Values) -> list[str]:
    return [
        *(f"--preset={name}" for name in presets),
        *(f"--config.{key}={value}" for key, value in changes.items()),
    ]


def _data_path(name: str, options: Options) -> str:
    return absolute(options.data_paths.get(name, ""))


def _training(cell: Cell, presets: list[str], changes: Values, seed: int, options: Options) -> Job:
    """The job that trains a cell."""
    presets = [*presets, *options.presets]
    shape = {"model.name": cell.model, "episode.ways": cell.ways, "episode.shots": cell.shots}
    changes = {"seed": seed, **shape, **changes}
    changes |= _QUICK if options.quick else {"data.path": _data_path(cell.data, options)}
    untrained = {"train.steps": 0} if cell.method == "random_init" else {}
    changes |= dict(options.changes) | untrained
    parts = [cell.data, cell.model, cell.method, f"{cell.ways}way{cell.shots}shot", *options.presets]
    folder = _workdir(options) / "-".join([*parts, f"seed{seed}"])
    config = load_config(cell.data, changes, presets)
    arguments = ("train", f"--config={cell.data}", *_flags(presets, changes), f"--workdir={folder}")
    return Job(arguments, folder, folder / run_folder.RESULTS, config)


def _supplement_jobs(cell: Cell, seed: int, options: Options) -> list[Job]:
    """ModGrad's training, after WRN's pre-training, which all shots share."""
    if cell.model != "wrn28_10":
        preset = "modgrad" if cell.model == "conv4" else "modgrad_resnet34"
        return [_training(cell, ["supplement", preset], {}, seed, options)]
    supervised = cell._replace(method="pretrain", shots=5)
    shared = options._replace(changes={k: v for k, v in options.changes.items() if not k.startswith("rule.")})
    first = _training(supervised, ["pretrain", "wrn"], {"train.steps": 60000}, seed, shared)
    second = _training(cell, ["supplement", "modgrad_wrn"], {"model.init_from": first.folder}, seed, options)
    return [first, second._replace(needs=first.folder)]


def _paper_jobs(cell: Cell, seed: int, options: Options) -> list[Job]:
    """The training, then the evaluation if the cell is not the run's own score."""
    presets, changes = cell.training
    training = _training(cell._replace(method=presets[-1]), presets, changes, seed, options)
    presets, changes = cell.scoring
    if not presets and not changes:
        return [training]
    if cell.tested_on:
        other = {**changes, "data.path": _data_path(cell.tested_on, options)}
        changes = {"data.split_seed": 1} if options.quick else other
    result = run_folder.results_path(
        training.folder, training.trains, override(training.trains, changes, presets)
    )
    arguments = ("evaluate", str(training.folder), *_flags(presets, changes))
    return [training, training._replace(arguments=arguments, result=result)]


def _workdir(options: Options) -> Path:
    return local(options.workdir) / ("quick" if options.quick else "")


def plan(table: str, options: Options) -> list[Job]:
    """The table's jobs in order. Tables that share a cell share its run folder."""
    if "seed" in options.changes:
        raise UserError("use --seeds, not --config.seed")
    if options.seeds < 1:
        raise UserError("--seeds must be at least 1")
    known = {
        name for cells in TABLES.values() for cell in cells for name in (cell.data, cell.tested_on) if name
    }
    for name in options.data_paths:
        if name not in known:
            raise unknown("data set", name, known)
    cells = [cell for cell in TABLES[table] if cell.method != QUOTED_ONLY]
    cell_jobs = _supplement_jobs if table == "modgrad" else _paper_jobs
    jobs = [job for cell in cells for seed in range(options.seeds) for job in cell_jobs(cell, seed, options)]
    named = [job for job in jobs if all(text in job.folder.name for text in options.only)]
    wanted = {folder for job in named for folder in (job.folder, job.needs)}
    chosen = [job for job in {job.arguments: job for job in jobs}.values() if job.folder in wanted]
    if not chosen:
        raise UserError(f"--only matches no job of {table}, whose names are like {jobs[0].folder.name}")
    return chosen


def reproduce(table: str, options: Options, dry_run: bool = False) -> None:
    """Skips finished jobs, resumes broken ones, and goes on past one that fails."""
    jobs, failed = plan(table, options), []
    for job in (job for job in jobs if not dry_run and not job.finished()):
        run_folder.check_compatible(job.folder, job.trains)
        check_source(job.trains, job.folder, f"--data {job.trains.data.name}=PATH")
    for number, job in enumerate(jobs, 1):
        command = shlex.join(["lapid", *job.arguments])
        if dry_run:
            print(f"# finished: {command}" if job.finished() else command)
        elif not job.finished() and job.folder not in failed and job.needs not in failed:
            log.info("[%d/%d] %s", number, len(jobs), command)
            with subprocess.Popen([sys.executable, "-m", "lapid_jax", *job.arguments]) as process:
                try:
                    status = process.wait()
                except KeyboardInterrupt as stop:
                    if isinstance(stop, Stopped):  # A Ctrl-C has reached it already.
                        process.terminate()
                    process.wait()  # It is saving its run.
                    raise
            if status in (130, 143):
                raise KeyboardInterrupt
            if status:
                failed.append(job.folder)
    if not dry_run and (results := [job.result for job in jobs if job.result.exists()]):
        print(report(results, _workdir(options) / f"report-{'-'.join([table, *options.presets])}"))
    if failed:
        raise UserError(f"{len(failed)} job(s) failed: {some(folder.name for folder in failed)}")
