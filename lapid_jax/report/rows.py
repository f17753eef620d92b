"""Finds results, and pools runs that differ only in their seed."""

import collections
import functools
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lapid_jax import run_folder, schema
from lapid_jax.config import flatten, load_config, override
from lapid_jax.errors import UserError
from lapid_jax.papers import PUBLISHED, Cell
from lapid_jax.presets import METHODS
from lapid_jax.records import Results
from lapid_jax.report.summary import protocol_label, shape_label
from lapid_jax.settings import Values

_PRESET_OF = {method.title: name for name, method in METHODS.items()}
# These pick one sample among equals, or have a column of their own.
_NO_DEPARTURE = ("seed", "eval.seed", "protocol", "code")
_TRAINED = "trained with "
_AFTER_TRAINING = ("eval.episodes", "eval.views", "eval.split")

log = logging.getLogger(__name__)


class Result(NamedTuple):
    """One results file, with the flat settings of its evaluation and of its training."""

    folder: Path
    content: Results
    settings: Values
    trained: Values


class Row(NamedTuple):
    """Results that differ only in their seed."""

    results: list[Result]
    cell: Cell
    details: dict[str, Any]
    """The settings that tell this row from others of the same cell and protocol."""

    @property
    def first(self) -> Results:
        """The first seed's results, for what all seeds share."""
        return self.results[0].content

    @property
    def method(self) -> str:
        """The method's usual name."""
        return self.first["method"]

    @property
    def task(self) -> str:
        """The data and the shape of its episodes."""
        other = f" → {self.cell.tested_on}" if self.cell.tested_on else ""
        return f"{self.cell.data}{other} {shape_label(self.first['protocol'])}"

    @property
    def published(self) -> float | None:
        """The LA-PID paper's figure for this cell, as a fraction."""
        protocol = self.first["protocol"]
        figure = (
            PUBLISHED.get(self.cell) if protocol["split"] == "test" and not protocol.get("vary") else None
        )
        return None if figure is None else figure / 100

    @property
    def departures(self) -> list[str]:
        """Where there is a published figure, the settings in which this row differs from the paper's."""
        if not self.published:
            return []
        result, (trained, scored) = self.results[0], _paper_settings(self.cell)
        ignored = schema.free_keys() | set(_NO_DEPARTURE)
        if result.settings["eval.rates"]:  # The rate is then one of the results.
            ignored.add("rule.learning_rate")
        listed = [
            f"{key}={value}"
            for key, value in result.settings.items()
            if key not in ignored and value != scored.get(key)
        ]
        if self.first["protocol"].get("other_images"):
            listed.append("not Ravi and Larochelle's images")
        return listed + [
            f"{_TRAINED}{key}={value}"
            for key, value in result.trained.items()
            if key not in (*ignored, *_AFTER_TRAINING)
            and value not in (trained.get(key), result.settings.get(key))
        ]

    def values(self, key: str) -> np.ndarray:
        """That entry of each seed's results, with NaN for a score that diverged."""
        return np.array([result.content.get(key, 0) for result in self.results], float)


@functools.cache
def _paper_settings(cell: Cell) -> tuple[Values, Values]:
    """Of a published cell's training, and of its evaluation."""
    presets, changes = cell.training
    trained = load_config(cell.data, changes, presets)
    presets, changes = cell.scoring
    return flatten(trained), flatten(override(trained, changes, presets))


def _cell(result: Result) -> Cell:
    settings, data, method = result.settings, result.trained["data.name"], result.content["method"]
    return Cell(
        data,
        settings["model.name"],
        _PRESET_OF.get(method, method),
        settings["episode.shots"],
        settings.get("episode.ways", 5),
        tested_on="" if settings["data.name"] == data else settings["data.name"],
        # Fine-tuning methods have no step count in the paper, so they take the tables' default.
        steps=5 if settings["eval.rates"] else settings["rule.steps"],
    )


def _result_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists():
        raise UserError(f"{path} does not exist")
    files, own = [], path / run_folder.CONFIG
    for folder in [path] if own.exists() else sorted(config.parent for config in path.rglob(own.name)):
        if (folder / run_folder.RESULTS).exists():
            files += [
                folder / run_folder.RESULTS,
                *sorted(folder.glob(f"{run_folder.EVALUATIONS}/[!.]*.json")),
            ]
        elif (folder / run_folder.METRICS).exists():
            log.warning("left out %s, which has not finished", folder)
    return files


def _read(path: Path) -> Result:
    folder = path.parent.parent if path.parent.name == run_folder.EVALUATIONS else path.parent
    trained = run_folder.read_config(folder)
    content, scored = run_folder.read_results(path, trained)
    return Result(folder, content, flatten(scored), flatten(trained))


def _identity(result: Result) -> dict[str, Any]:
    """All that pooled results share. A rate chosen on validation may differ by seed."""
    free = schema.free_keys() | {"seed", *(["rule.learning_rate"] if result.settings["eval.rates"] else [])}
    shared = {key: value for key, value in result.settings.items() if key not in free}
    # A launcher starts each seed from that seed's pre-training.
    shared["model.init_from"] = re.sub(r"seed\d+$", "seedN", shared["model.init_from"])
    left_out = free | {"model.init_from", *_AFTER_TRAINING}
    shared |= {_TRAINED + key: value for key, value in result.trained.items() if key not in left_out}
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
        pool, seed = pools[repr(sorted(_identity(result).items()))], result.settings["seed"]
        # A copied folder is the same seed, not a second one. Scoring an older run again adds its episodes.
        if seed not in pool or (
            result.content["episode_scores"] and not pool[seed].content["episode_scores"]
        ):
            pool[seed] = result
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
            varying = [
                key for key in own if any(other.get(key, own[key]) != own[key] for other in identities)
            ]
            rows.append(Row(results, cell, _telling(own, varying)))
    return rows
