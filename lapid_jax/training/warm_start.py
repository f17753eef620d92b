"""Starts a run from another run's weights, or from pretrained ones."""

import logging
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from lapid_jax import run_folder
from lapid_jax.bucket import in_bucket
from lapid_jax.config import declarations, differences
from lapid_jax.errors import UserError
from lapid_jax.models import BACKBONES
from lapid_jax.models.pretrained import load_pretrained
from lapid_jax.records import History
from lapid_jax.rules import RULES
from lapid_jax.settings import Change
from lapid_jax.training.trained import load_trained
from lapid_jax.weights import Arrays, Weights, filled, named_arrays

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """Weights to start from, and what they have seen."""

    arrays: Arrays
    history: History
    other_rule: str = ""
    """A setting by which its rule means something else here, whatever its shapes."""


def _unseen(name: str = "", revision: str = "") -> History:
    return History(
        seen={"train": [], "val": []}, pretrained=name, pretrained_revision=revision, started_afresh=[]
    )


def load_origin(config: ConfigDict) -> Origin:
    """Whatever `model.init_from` names."""
    source, backbone = config.model.init_from, config.model.name
    if not source:
        return Origin({}, _unseen())
    path = Path(source)
    of_a_run = path.is_file() or any(
        (path / name).exists() for name in (run_folder.CHECKPOINTS, run_folder.METRICS)
    )
    if not (of_a_run or in_bucket(source)):
        pretrained = load_pretrained(source)
        if pretrained.backbone != backbone:
            raise UserError(f"{source} needs model.name={pretrained.backbone}")
        return Origin(named_arrays(pretrained.weights), _unseen(pretrained.name, pretrained.revision))
    trained = load_trained(path)
    if (reached := trained.record["step"]) < trained.config.train.steps:
        log.warning("%s is unfinished, at step %d of %d", source, reached, trained.config.train.steps)
    changed, keys = differences(trained.config, config), declarations(config)
    of_backbone = BACKBONES.own_keys(backbone, keys) if backbone in BACKBONES else {}
    for key in (
        "model.name",
        *(k for k, entry in of_backbone.items() if entry.setting.change is not Change.UNLEARNED),
    ):
        if key in changed:
            raise UserError(f"{source} needs {key}={changed[key][0]}")
    of_rule = RULES.own_keys(config.rule.name, keys)
    binding = [key for key, entry in keys.items() if entry.setting.change is Change.UNLEARNED]
    binding += [key for key, entry in of_rule.items() if entry.setting.change is Change.NEVER]
    arrays = {name.removeprefix("best/0/"): array for name, array in trained.arrays.items()}
    history = _unseen(trained.record["pretrained"], trained.record["pretrained_revision"])
    history["seen"] = trained.record["seen"]
    return Origin(arrays, history, next((key for key in binding if key in changed), ""))


def warm_start(fresh: Weights, origin: Origin, measures_stats: bool) -> tuple[Weights, list[str]]:
    """`fresh` with the origin's backbone, and its head and rule too where they fit. Also names those that do not."""
    weights, afresh = dict(fresh), []
    for part in sorted(fresh.keys() - {"classes"}) if origin.arrays else ():
        stored = {name for name in origin.arrays if name.partition("/")[0] == part}
        wanted = set(named_arrays({part: fresh[part]}))
        if part == "stats" and wanted and not stored:
            if measures_stats:
                continue
            raise UserError("model.init_from has no stored statistics, which model.norm=frozen needs")
        try:
            if part == "rule" and stored and origin.other_rule:
                raise UserError(f"it was learned with another {origin.other_rule}")
            if part in ("head", "rule") and stored != wanted:
                raise UserError("it is of another kind")
            weights |= filled({part: fresh[part]}, origin.arrays)
        except UserError as error:
            if part not in ("head", "rule"):
                raise
            if stored:
                log.warning("the %s of model.init_from is not used: %s", part, error)
                afresh.append(part)
    return weights, afresh
