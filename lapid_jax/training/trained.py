"""Trained weights with their config, from a run folder or from an exported file."""

import json
import logging
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy
from ml_collections import ConfigDict

from lapid_jax import run_folder
from lapid_jax.bucket import opened
from lapid_jax.config import flatten, restored
from lapid_jax.errors import UserError
from lapid_jax.files import header_of, write_whole
from lapid_jax.records import Record
from lapid_jax.settings import Values
from lapid_jax.training import checkpoints
from lapid_jax.weights import Arrays, Weights, filled, named_arrays

_METADATA_KEY = "lapid_jax"

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    """What evaluation and prediction need of a run."""

    config: ConfigDict
    arrays: Arrays
    """The models that were best on validation, under `best/0/`, `best/1/` and so on."""
    record: Record

    def models(self, like: Weights, other_steps: bool = False) -> list[Weights]:
        """The stored models, best first, as trees shaped like `like`.

        With `other_steps` the rule keeps its stored shapes, since its tables have a row for each step of training.
        """
        return [
            {
                name: filled({name: part}, self.arrays, f"best/{rank}/", other_steps and name == "rule")[name]
                for name, part in like.items()
            }
            for rank in range(len(self.record["best"]))
        ]


def load_checkpoint(folder: Path) -> checkpoints.Checkpoint | None:
    """A run's newest good checkpoint, in today's format, if its `config.json` still describes it."""
    checkpoint = checkpoints.load_newest(folder / run_folder.CHECKPOINTS)
    if checkpoint is None:
        return None
    record = run_folder.record_from(checkpoint.record, folder)
    run_folder.check_unedited(folder, run_folder.read_config(folder), record["config"])
    return checkpoint._replace(record=record)


def best_of(config: ConfigDict, checkpoint: checkpoints.Checkpoint) -> Trained:
    """The best models of a checkpoint, or its current one if it comes before the first validation."""
    record = checkpoint.record.copy()
    prefixes = [f"best/{rank}/" for rank in range(len(record["best"]))] or ["state/weights/"]
    record["best"] = record["best"] or [{"step": record["step"], "score": None}]
    return Trained(
        config, named_arrays({"best": [checkpoint.weights(prefix) for prefix in prefixes]}), record
    )


def load_trained(path: str | Path) -> Trained:
    """Reads a run folder's newest good checkpoint, or a file from `export`. Neither can run code."""
    with opened(path) as copy:
        return _load_local(copy.path)


def _load_local(path: Path) -> Trained:
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if path.is_dir():
        config, checkpoint = run_folder.read_config(path), load_checkpoint(path)
        if checkpoint is None:
            raise UserError(f"{path} has no checkpoint yet")
        return best_of(config, checkpoint)
    if not (header := header_of(path, _METADATA_KEY)):
        raise UserError(f"{path} is neither a run folder nor a whole file from `lapid export`")
    return unpacked(header, safetensors.numpy.load_file(path), path)


def packed(trained: Trained) -> tuple[Values, Arrays]:
    """The best model as a file's header and arrays, with no paths of this machine."""
    values = flatten(trained.config)
    values["model.init_from"] = Path(values["model.init_from"]).name
    if values["problem"] == "features" and Path(values["model.name"]).is_dir():
        values["model.name"] = Path(values["model.name"]).absolute().name
    if "data.path" in values:
        values["data.path"] = ""
    config = run_folder.stored_form(restored(values))
    record = {**trained.record, "best": trained.record["best"][:1], "config": config}
    arrays = {name: array for name, array in trained.arrays.items() if name.startswith("best/0/")}
    return {"config": config, "record": record}, arrays


def unpacked(header: Values, arrays: Arrays, path: Path) -> Trained:
    """The inverse of `packed`, for what was read from that file."""
    config = run_folder.from_stored_form(header["config"], path)
    return Trained(config, arrays, run_folder.record_from(header["record"], path))


def export(run: str | Path, output: str | Path) -> None:
    """Writes a run's best model and its config as one safetensors file, with no paths of this machine."""
    trained = load_trained(run)
    if Path(output).exists():
        raise UserError(f"{output} exists already")
    header, arrays = packed(trained)
    write_whole(Path(output), safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(header)}))
    chosen, reached = trained.record["best"][0]["step"], trained.record["step"]
    log.info(
        "wrote the model of step %d, from a run at step %d of %d", chosen, reached, trained.config.train.steps
    )
