"""A run folder's plain files: its config, its log and its results."""

import contextlib
import hashlib
import json
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import filelock
import numpy as np
from ml_collections import ConfigDict

from lapid_jax import migrations
from lapid_jax.config import declarations, differences, flatten, restored
from lapid_jax.errors import UserError, some
from lapid_jax.files import flush, replacing, write_whole
from lapid_jax.locks import exclusive
from lapid_jax.migrations import FORMAT_VERSION, Stored
from lapid_jax.records import Record, Results
from lapid_jax.settings import Change
from lapid_jax.weights import Arrays

LogLine = dict[str, Any]
CONFIG = "config.json"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
INSPECTION = "inspection.npz"
CHECKPOINTS = "checkpoints"
EVALUATIONS = "evaluations"


def read_json(path: Path) -> Stored:
    """A JSON object from a file."""
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def json_or_none(path: Path) -> Stored | None:
    """None for a file that is missing or damaged."""
    try:
        return read_json(path)
    except (UserError, FileNotFoundError):
        return None


def write_json(path: Path, content: object) -> None:
    """Writes it whole."""
    write_whole(path, json.dumps(content, indent=2) + "\n")


def stored_form(config: ConfigDict) -> Stored:
    """A config as it is saved."""
    return {"format_version": FORMAT_VERSION, **json.loads(config.to_json())}


def from_stored_form(stored: Stored, origin: Path) -> ConfigDict:
    """The inverse of `stored_form`, from any format so far."""
    values = flatten(stored)
    try:
        for step in migrations.since(values.pop("format_version", None), origin):
            values = step.config(values)
    except KeyError as error:
        raise UserError(f"{origin} is damaged: it lacks {error}") from error
    return restored(values)


def record_from(stored: Stored | Record, origin: Path) -> Record:
    """The record of a run folder or an exported file, from any format so far."""
    record = dict(stored)
    version = cast(Stored, record.get("config") or {"format_version": 1})["format_version"]
    for step in migrations.since(version, origin):
        record = step.record(record, read_metrics(origin))
    return cast(Record, record)


def read_results(path: Path, trained: ConfigDict) -> tuple[Results, ConfigDict]:
    """A results file of the run with that config, from any format so far, and the config that it was scored with."""
    results = read_json(path)
    if not isinstance(results.get("config"), dict):
        raise UserError(f"{path} is damaged, or is not a results file")
    scored = from_stored_form(results["config"], path)
    for step in migrations.since(results["config"]["format_version"], path):
        results = step.results(results, flatten(trained), flatten(scored))
    if lacking := sorted({*Results.__required_keys__, results.get("metric", "metric")} - results.keys()):
        raise UserError(f"{path} is damaged: it lacks {some(lacking)}")
    return cast(Results, results), scored


def _changes(stored: ConfigDict, config: ConfigDict) -> dict[str, tuple[Any, Any]]:
    """What resuming cannot change."""
    changed = differences(stored, config)
    for key, entry in declarations(config).items():
        if entry.setting.change is Change.GROW and key in changed and config[key] > stored[key]:
            del changed[key]
    return changed


def check_unedited(folder: Path, config: ConfigDict, trained: Stored | None) -> None:
    """Refuses a `config.json` that does not describe the weights, given the stored form of one that does."""
    changed = _changes(from_stored_form(trained, folder), config) if trained else {}
    if config.eval.rates:  # A result gives the rate that was chosen among them.
        changed.pop("rule.learning_rate", None)
    if changed:
        were = some(f"{key}={old!r}" for key, (old, _) in changed.items())
        raise UserError(
            f"{folder / CONFIG} has been edited since the run was trained with {were}; put that back"
        )


def read_config(folder: Path) -> ConfigDict:
    """The config of the run in that folder."""
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {CONFIG}")
    config = from_stored_form(read_json(folder / CONFIG), folder / CONFIG)
    check_unedited(folder, config, (json_or_none(folder / RESULTS) or {}).get("config"))
    return config


def results_path(folder: Path, trained: ConfigDict, config: ConfigDict) -> Path:
    """`results.json` for the run's own settings. Any other evaluation has a file of its own."""
    changed = {key: new for key, (_, new) in differences(trained, config).items() if new is not None}
    if (path := config.data.get("path", "")) != trained.data.get("path", ""):
        changed["data.path"] = path
    if not changed:
        return folder / RESULTS
    digest = hashlib.sha256(ascii(sorted(changed.items())).encode()).hexdigest()[:8]
    return folder / EVALUATIONS / f"{'-'.join(sorted(changed)[:3])}-{digest}.json"


def check_compatible(folder: Path, config: ConfigDict) -> None:
    """Refuses to train `config` in a folder that holds anything else."""
    if not (folder / CONFIG).exists():
        if found := [
            name for name in (METRICS, RESULTS, CHECKPOINTS, "tensorboard") if (folder / name).exists()
        ]:
            raise UserError(f"{folder} holds {found[0]} but no {CONFIG}; choose another --workdir")
        return
    stored = read_config(folder)
    if not (
        read_metrics(folder) or (folder / RESULTS).exists() or any((folder / CHECKPOINTS).glob("[0-9]*"))
    ):
        return  # It never took a step.
    changed = _changes(stored, config)
    if changed.pop("code", None) and stored.code:
        raise UserError(
            f"{folder} was trained with other code than the config file now defines; choose another --workdir"
        )
    if changed:
        listed = "; ".join(
            f"{key} is {old!r} there and {new!r} here"
            for key, (old, new) in changed.items()
            if None not in (old, new)
        )
        resume = "" if stored.code else f", or resume that one: lapid train --config {folder / CONFIG}"
        raise UserError(f"{folder} holds a different run ({listed}); choose another --workdir{resume}")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out. The lock ends with this one, however it ends."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = exclusive(folder / ".lock", wait=False)
    except filelock.Timeout:
        raise UserError(f"another process is training in {folder}") from None
    with lock:
        try:
            yield
        finally:
            refused_at_the_start = all(path.name.startswith(".lock") for path in folder.iterdir())
            if is_new and refused_at_the_start:
                shutil.rmtree(folder)


def read_metrics(folder: Path) -> list[LogLine]:
    """The log's lines, less any that a crash cut short."""
    lines = []
    for line in (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else []:
        with contextlib.suppress(ValueError):
            lines.append(json.loads(line))
    return [line for line in lines if isinstance(line, dict) and "step" in line]


def write_inspection(folder: Path, arrays: Arrays) -> None:
    """Saves the arrays that figures are drawn from."""
    with replacing(folder / INSPECTION) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_inspection(folder: Path) -> Arrays:
    """The arrays that figures are drawn from, if the folder has them."""
    if not (folder / INSPECTION).exists():
        return {}
    try:
        with np.load(folder / INSPECTION) as arrays:
            return dict(arrays)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{folder / INSPECTION} is damaged") from error


def append_durably(path: Path, content: bytes) -> None:
    """Appends, and waits for the disk: a checkpoint must never be ahead of the log."""
    with path.open("ab") as file:
        file.write(content)
    flush(path)
