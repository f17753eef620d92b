"""A run folder's plain files: its config, its log and its results."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict

from lapid_jax.config import flatten, override
from lapid_jax.errors import UserError
from lapid_jax.files import flush, replacing, write_whole

FORMAT_VERSION = 1
CONFIG = "config.json"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
INSPECTION = "inspection.npz"
CHECKPOINTS = "checkpoints"
EVALUATIONS = "evaluations"

MACHINE_KEYS = frozenset(
    {
        "data.path",  # The data itself is compared, by its digest.
        "data.placement",
        "model.convolution",
        "rule.remat",
        "train.task_slice",
        "train.log_spectra",
        "train.checkpoint_every",
        "train.checkpoint_seconds",
    }
)
"""Keys that change nothing beyond rounding, and so may differ when a run resumes."""


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object from a file."""
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def write_json(path: Path, content: Any) -> None:
    """Writes it whole."""
    write_whole(path, json.dumps(content, indent=2) + "\n")


def stored_form(config: ConfigDict) -> dict[str, Any]:
    """A config as it is saved."""
    return {"format_version": FORMAT_VERSION, **json.loads(config.to_json())}


def from_stored_form(stored: dict[str, Any], origin: Path) -> ConfigDict:
    """The inverse of `stored_form`. Keys added since it was saved take their defaults."""
    if stored.get("format_version") != FORMAT_VERSION:
        raise UserError(
            f"{origin} has format version {stored.get('format_version')}, and this release reads {FORMAT_VERSION}"
        )
    return override({key: value for key, value in stored.items() if key != "format_version"})


def read_config(folder: Path) -> ConfigDict:
    """The config of the run in that folder."""
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {CONFIG}")
    return from_stored_form(read_json(folder / CONFIG), folder / CONFIG)


def differences(old: ConfigDict, new: ConfigDict) -> dict[str, tuple[Any, Any]]:
    """The keys that would change a result, with both values."""
    before, after = flatten(old), flatten(new)
    pairs = {key: (before.get(key), after.get(key)) for key in before | after if key not in MACHINE_KEYS}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def results_path(folder: Path, trained: ConfigDict, config: ConfigDict) -> Path:
    """`results.json` for the run's own settings. Any other evaluation has a file of its own."""
    changed = {key: new for key, (_, new) in differences(trained, config).items()}
    if config.data.path != trained.data.path:
        changed["data.path"] = config.data.path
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
    changed = differences(stored, config)
    if config.train.steps > stored.train.steps:
        del changed["train.steps"]
    if changed.pop("code", None) and stored.code:
        raise UserError(
            f"{folder} was trained with other code than the config file now defines; choose another --workdir"
        )
    if changed:
        listed = "; ".join(f"{key} is {old!r} there and {new!r} here" for key, (old, new) in changed.items())
        resume = "" if stored.code else f", or resume that one: lapid train --config {folder / CONFIG}"
        raise UserError(f"{folder} holds a different run ({listed}); choose another --workdir{resume}")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out. The operating system releases the lock however this one ends."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"another process is training in {folder}") from None
    with lock:
        try:
            yield
        finally:
            if is_new and [path.name for path in folder.iterdir()] == [
                ".lock"
            ]:  # It was refused at the start.
                shutil.rmtree(folder)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The log's lines, less any that a crash cut short."""
    lines = []
    for line in (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else []:
        with contextlib.suppress(ValueError):
            lines.append(json.loads(line))
    return lines


def write_inspection(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    """Saves the arrays that figures are drawn from."""
    with replacing(folder / INSPECTION) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def append_durably(path: Path, content: bytes) -> None:
    """Appends, and waits for the disk: a checkpoint must never be ahead of the log."""
    with path.open("ab") as file:
        file.write(content)
    flush(path)
