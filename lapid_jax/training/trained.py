"""Trained weights with their config, from a run folder or from an exported file."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from ml_collections import ConfigDict

from lapid_jax import run_folder
from lapid_jax.config import override
from lapid_jax.errors import UserError
from lapid_jax.files import write_whole
from lapid_jax.problems import Weights
from lapid_jax.training import checkpoints

_METADATA_KEY = "lapid_jax"

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    """What evaluation and prediction need of a run."""

    config: ConfigDict
    arrays: dict[str, np.ndarray]
    """The models that were best on validation, under `best/0/`, `best/1/` and so on."""
    record: dict[str, Any]
    """`step`, `best` (each model's `step` and `score`), `seen` (class names by split) and `pretrained`."""

    def models(self, like: Weights) -> list[Weights]:
        """The stored models, best first, as trees shaped like `like`."""
        return [
            checkpoints.filled(like, self.arrays, f"best/{rank}/") for rank in range(len(self.record["best"]))
        ]


def load_trained(path: str | Path) -> Trained:
    """Reads a run folder's newest good checkpoint, or a file from `export`. Neither can run code."""
    path = Path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if path.is_dir():
        config = run_folder.read_config(path)
        checkpoint = checkpoints.load_newest(path / run_folder.CHECKPOINTS)
        if checkpoint is None:
            raise UserError(f"{path} has no checkpoint yet")
        arrays, record = checkpoint
        if not record["best"]:  # Stopped before its first validation.
            arrays = {name.replace("state/weights/", "best/0/"): array for name, array in arrays.items()}
            record["best"] = [{"step": record["step"], "score": None}]
        return Trained(
            config, {name: array for name, array in arrays.items() if name.startswith("best/")}, record
        )
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"{path} is neither a run folder nor a whole file from `lapid export`") from error
    return Trained(
        run_folder.from_stored_form(header["config"], path),
        safetensors.numpy.load_file(path),
        header["record"],
    )


def export(run: str | Path, output: str | Path) -> None:
    """Writes a run's best model and its config as one safetensors file, with no paths of this machine."""
    trained = load_trained(run)
    if Path(output).exists():
        raise UserError(f"{output} exists already")
    config = override(
        trained.config, {"data.path": "", "model.init_from": Path(trained.config.model.init_from).name}
    )
    header = {
        "config": run_folder.stored_form(config),
        "record": trained.record | {"best": trained.record["best"][:1]},
    }
    arrays = {name: array for name, array in trained.arrays.items() if name.startswith("best/0/")}
    write_whole(Path(output), safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(header)}))
    chosen, reached = trained.record["best"][0]["step"], trained.record["step"]
    log.info("wrote the model of step %d, from a run at step %d of %d", chosen, reached, config.train.steps)


def shapes_of(init: Any) -> Weights:
    """The shapes that `init(key)` gives."""
    return jax.eval_shape(init, jax.random.key(0))
