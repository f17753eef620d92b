"""Finds results, names their methods, and pools runs that differ only in their seed."""

import collections
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lapid_jax import run_folder
from lapid_jax.config import flatten, override, preset_changes
from lapid_jax.configs.presets import PRESETS
from lapid_jax.configs.tables import PUBLISHED, Cell
from lapid_jax.errors import UserError
from lapid_jax.report.summary import protocol_label, shape_label

METHOD_NAMES = {
    "lapid": "LA-PID",
    "lapid++": "LA-PID++",
    "lapid_no_d": "LA-PID without D",
    "lapid_p": "LA-PID without I and D",
    "lapid_no_i": "LA-PID without I",
    "lapid_weights_only": "LA-PID, weight inputs",
    "lapid_gradients_only": "LA-PID, gradient inputs",
    "lapid_random_init": "LA-PID + Random Init",
    "random_init": "Random Init",
    "maml": "MAML",
    "fomaml": "First-order MAML",
    "layer_rates": "MAML++",
    "meta_sgd": "Meta-SGD",
    "alfa": "ALFA",
    "modgrad": "ModGrad",
    "modgrad_pid": "ModGrad + PID",
    "anil": "ANIL",
    "pid": "PID, fixed gains",
    "protonet": "ProtoNet",
    "class_means": "Class means",
    "pretrain": "Pre-training + class means",
    "baseline": "Baseline",
    "baseline++": "Baseline++",
    "finetune": "MAML + Finetune",
    "l2tt": "L2TT (quoted)",
}
_TRAINED = "trained with "
_SCALE = ("train.steps", "model.filters", "model.activation", "model.init_from", "train.muon")
_SCORING = ("eval.episodes", "eval.views")
_AFTER_TRAINING = (*_SCORING, "eval.split")

log = logging.getLogger(__name__)


class Result(NamedTuple):
    """One results file, with the flat settings of its evaluation and of its training."""

    folder: Path
    content: dict[str, Any]
    settings: dict[str, Any]
    trained: dict[str, Any]


class Row(NamedTuple):
    """Results that differ only in their seed."""

    results: list[Result]
    cell: Cell
    details: dict[str, Any]
    """The settings that tell this row from others of the same cell and protocol."""

    @property
    def first(self) -> dict[str, Any]:
        """The first seed's results, for what all seeds share."""
        return self.results[0].content

    @property
    def method(self) -> str:
        """The method's usual name."""
        return METHOD_NAMES.get(self.cell.method, self.cell.method)

    @property
    def task(self) -> str:
        """The data and the shape of its episodes."""
        other = f" → {self.cell.tested_on}" if self.cell.tested_on else ""
        return f"{self.cell.data}{other} {shape_label(self.first['protocol'])}"

    @property
    def published(self) -> float | None:
        """The LA-PID paper's figure for this cell, as a fraction."""
        figure = PUBLISHED.get(self.cell) if self.first["protocol"]["split"] == "test" else None
        return None if figure is None else figure / 100

    @property
    def departures(self) -> list[str]:
        """Where there is a published figure, the settings in which this row differs from the paper's."""
        if not self.published:
            return []
        paper = flatten(override({}, preset_changes(["paper", *{self.cell.method} & set(PRESETS)])))
        ours = self.results[0].trained | {key: self.results[0].settings[key] for key in _SCORING}
        return [
            f"{key}={ours[key]}"
            for key in dict.fromkeys([*_SCALE, *_SCORING, *PRESETS["paper"]])
            if ours[key] != paper[key]
        ]

    def values(self, key: str) -> np.ndarray:
        """That entry of each seed's results, with NaN for a score that diverged."""
        return np.array([result.content[key] for result in self.results], float)


def _method(settings: Mapping[str, Any]) -> str:
    rule, inputs = settings["rule.name"], set(settings["rule.inputs"])
    head_only = all(pattern.startswith("head/") for pattern in settings["model.adapt"])
    if settings["problem"] == "supervised":
        tuned = "baseline++" if settings["model.head"] == "cosine" else "baseline"
        return tuned if settings["rule.steps"] else "pretrain"
    marks = {
        "lapid": {
            "lapid_random_init": not settings["train.learn_init"],
            "lapid++": not settings["rule.accumulate"],
            "lapid_p": settings["rule.terms"] == "p",
            "lapid_no_d": settings["rule.terms"] == "pi",
            "lapid_no_i": settings["rule.terms"] == "pd",
            "lapid_weights_only": all(name.startswith("weight") for name in inputs),
            "lapid_gradients_only": all(name.startswith("gradient") for name in inputs),
        },
        "modgrad": {"modgrad_pid": settings["rule.then_pid"]},
        "sgd": {
            "random_init": not settings["train.learn_init"],
            "protonet": not settings["rule.steps"] and settings["model.head"] == "prototype",
            "class_means": not settings["rule.steps"] and settings["model.head"] == "cosine",
            "finetune": settings["eval.rates"],
            "anil": head_only,
            "fomaml": settings["rule.first_order"],
            "maml": True,
        },
    }
    return next((name for name, applies in marks.get(rule, {}).items() if applies), rule)


def _cell(result: Result) -> Cell:
    settings, data = result.settings, result.trained["data.name"]
    tested_on = "" if settings["data.name"] == data else settings["data.name"]
    # Fine-tuning methods have no step count in the paper, so they take the tables' default.
    steps = 5 if settings["eval.rates"] else settings["rule.steps"]
    return Cell(
        data,
        settings["model.name"],
        _method(settings),
        settings["episode.shots"],
        settings["episode.ways"],
        tested_on,
        steps,
    )


def _result_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists():
        raise UserError(f"{path} does not exist")
    files = []
    for config in (
        [path / run_folder.CONFIG]
        if (path / run_folder.CONFIG).exists()
        else sorted(path.rglob(run_folder.CONFIG))
    ):
        if (config.parent / run_folder.RESULTS).exists():
            files += [
                config.parent / run_folder.RESULTS,
                *sorted(config.parent.glob(f"{run_folder.EVALUATIONS}/[!.]*.json")),
            ]
        elif (config.parent / run_folder.METRICS).exists():
            log.warning("left out %s, which has not finished", config.parent)
    return files


def _read(path: Path) -> Result:
    folder = path.parent.parent if path.parent.name == run_folder.EVALUATIONS else path.parent
    content = run_folder.read_json(path)
    if "config" not in content:
        raise UserError(f"{path} is not a results file")
    settings = flatten(run_folder.from_stored_form(content["config"], path))
    return Result(folder, content, settings, flatten(run_folder.read_config(folder)))


def _identity(result: Result) -> dict[str, Any]:
    """All that pooled results share. A rate chosen on validation may differ by seed."""
    free = (
        run_folder.MACHINE_KEYS
        | {"seed"}
        | ({"rule.learning_rate"} if result.settings["eval.rates"] else set())
    )
    shared = {key: value for key, value in result.settings.items() if key not in free}
    # A launcher starts each seed from that seed's pre-training.
    shared["model.init_from"] = re.sub(r"seed\d+$", "seedN", shared["model.init_from"])
    shared |= {
        f"{_TRAINED}{key}": result.trained.get(key)
        for key in shared
        if key not in ("model.init_from", *_AFTER_TRAINING)
    }
    return shared | {"data digest": result.content["protocol"]["digest"][:6]}


def _telling(identity: dict[str, Any], varying: list[str]) -> dict[str, Any]:
    """Those settings and any that the evaluation changed, less what other columns or the evaluation's repeat."""
    changed = [key for key in identity if identity[key] != identity.get(_TRAINED + key, identity[key])]
    shown = varying + [
        key for key in changed if key != "rule.steps" and not key.startswith(("data.", "episode.", "eval."))
    ]
    return {
        key: identity[key]
        for key in shown
        if identity[key] != ""
        and not (key.startswith(_TRAINED) and key.removeprefix(_TRAINED) not in changed)
    }


def collect(paths: Iterable[Path]) -> list[Row]:
    """The rows of all finished runs at or under those paths."""
    files = dict.fromkeys(file.resolve() for path in paths for file in _result_files(path))
    pools: dict[str, dict[int, Result]] = collections.defaultdict(dict)
    for result in map(_read, files):
        # A copied folder is the same seed, not a second one.
        pools[repr(_identity(result))].setdefault(result.settings["seed"], result)
    if not pools:
        raise UserError("found no finished run")
    alike = collections.defaultdict(list)
    for pool in pools.values():
        results = list(pool.values())
        alike[_cell(results[0]), protocol_label(results[0].content["protocol"])].append(results)
    rows = []
    for (cell, _), groups in alike.items():
        identities = [_identity(results[0]) for results in groups]
        for results, own in zip(groups, identities, strict=True):
            varying = [key for key in own if any(other.get(key) != own[key] for other in identities)]
            rows.append(Row(results, cell, _telling(own, varying)))
    return rows
