"""Starts a run from another run's weights, or from pretrained ones."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from lapid_jax import run_folder
from lapid_jax.errors import UserError
from lapid_jax.models.pretrained import load_pretrained
from lapid_jax.problems import Weights
from lapid_jax.training import checkpoints
from lapid_jax.training.trained import load_trained

_NOTHING_SEEN: dict[str, list[str]] = {"train": [], "val": []}

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """Weights to start from, and what they have seen."""

    arrays: dict[str, np.ndarray]
    history: dict[str, Any]
    same_method: bool = False


def load_origin(config: ConfigDict) -> Origin:
    """Whatever `model.init_from` names."""
    source = config.model.init_from
    if not source:
        if config.model.norm == "frozen" and config.problem != "supervised":
            raise UserError(
                "model.norm=frozen needs stored statistics: set model.init_from to pre-trained weights"
            )
        return Origin({}, {"seen": _NOTHING_SEEN, "pretrained": ""})
    path = Path(source)
    if path.is_file() or (path / run_folder.CHECKPOINTS).exists() or (path / run_folder.METRICS).exists():
        trained = load_trained(path)
        name, history = (
            trained.config.model.name,
            {key: trained.record[key] for key in ("seen", "pretrained")},
        )
        if (reached := trained.record["step"]) < trained.config.train.steps:
            log.warning("%s is unfinished, at step %d of %d", source, reached, trained.config.train.steps)
        if name == "conv4" and trained.config.model.activation != config.model.activation:
            raise UserError(f"{source} needs model.activation={trained.config.model.activation}")
        arrays = {key.removeprefix("best/0/"): array for key, array in trained.arrays.items()}
        method = (
            "rule.name",
            "rule.inputs",
            "rule.terms",
            "rule.generated",
            "rule.learning_rate",
            "model.adapt",
        )
        same_method = not set(method) & set(run_folder.differences(trained.config, config))
    else:
        pretrained = load_pretrained(source)
        name, history = pretrained.backbone, {"seen": _NOTHING_SEEN, "pretrained": pretrained.name}
        arrays, same_method = checkpoints.named_arrays(pretrained.weights), False
    if name != config.model.name:
        raise UserError(f"{source} holds a {name}, but model.name is {config.model.name}")
    if (
        config.model.norm == "frozen"
        and name != "dinov2_small"
        and not any(key.startswith("stats/") for key in arrays)
    ):
        raise UserError(f"{source} has no stored statistics, which model.norm=frozen needs")
    return Origin(arrays, history, same_method)


def warm_start(fresh: Weights, origin: Origin) -> Weights:
    """`fresh` with the origin's backbone, and its head and rule too where they fit."""
    weights = dict(fresh)
    for part in fresh if origin.arrays else ():
        try:
            if part != "classes" and (part != "rule" or origin.same_method):
                weights[part] = checkpoints.filled(fresh[part], origin.arrays, f"{part}/")
        except UserError:
            if part in ("backbone", "stats"):
                raise
    return weights
