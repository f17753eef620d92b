"""Brings what was stored in an earlier format up to today's, one version at a time.

A step states what was true in its format. It never reads a default, so defaults are free to change.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lapid_jax.errors import UserError
from lapid_jax.presets import method_name
from lapid_jax.settings import Values

FORMAT_VERSION = 2
Stored = dict[str, Any]

_LATE_KEYS_1: Stored = {
    "code": "",
    "backend": "auto",
    "data.warp": 0.0,
    "data.jitter": 0.0,
    "episode.vary": False,
    "model.fixed": (),
    "rule.proximal": 0.0,
    "adjoint.name": "unrolled",
    "estimator.name": "exact",
    "train.ways": 0,
    "train.shots": 0,
    "train.queries": 0,
    "train.folds": 1,
    "train.turn_loss": 0.0,
    "train.muon": 0.0,
    "train.log_spectra": False,
    "eval.views": 1,
    "eval.models": 0,
}
_RULE_KEYS_1: dict[str, Values] = {
    "lapid": {"rule.shared": False, "rule.wide": False, "rule.leak": 0.0, "rule.cues": 0},
    "alfa": {"rule.weight_decay": 5e-6, "rule.detach": True},
    "modgrad": {"rule.context": 300, "rule.hidden": 64, "rule.context_limit": 0.0},
}
_WIDTHS_1 = {"conv4": 48, "wrn28_10": 160, "dinov2_small": 384} | {f"resnet{n}": 64 for n in (12, 18, 34, 50)}


def _config_1(stored: Values) -> Stored:
    values = _LATE_KEYS_1 | dict(_RULE_KEYS_1.get(stored["rule.name"], {})) | dict(stored)
    if values["model.name"] == "conv4":
        values.setdefault("model.activation", "leaky_relu")
    elif values.get("model.activation") == "leaky_relu":  # It was passed to no other backbone.
        del values["model.activation"]
    if values["model.name"] in _WIDTHS_1:
        values["model.readouts"] = ()
    values["model.filters"] = values["model.filters"] or _WIDTHS_1.get(values["model.name"], 0)
    if values["problem"] in ("regression", "reinforcement"):
        values["model.name"] = "perceptron"
    return values


def _record_1(stored: Stored, log: Sequence[Values]) -> Stored:
    counts = [line.get("skipped", 0) for line in log if line["step"] <= stored["step"]]
    unknown: Stored = {"pretrained_revision": "", "started_afresh": [], "versions": {}, "config": None}
    return stored | unknown | {"skipped_steps": sum(counts) if counts else None}


def _results_1(stored: Stored, trained: Values, scored: Values) -> Stored:
    backbone, filters = scored["model.name"], scored.get("model.filters")
    unusual = [f"filters={filters}"] if filters and filters != _WIDTHS_1.get(backbone, filters) else []
    unusual += ["activation=gelu"] if scored.get("model.activation") == "gelu" else []
    return stored | {
        "method": method_name(trained, scored),
        "backbone": f"{backbone} ({', '.join(unusual)})" if unusual else backbone,
        "episode_scores": None,
        "skipped_steps": None,
        "started_afresh": [],
        "versions": {"trained": {}, "scored": {}},
    }


class Step(NamedTuple):
    """From one format to the next."""

    config: Callable[[Values], Stored]
    record: Callable[[Stored, Sequence[Values]], Stored]
    results: Callable[[Stored, Values, Values], Stored]


_STEPS = {1: Step(_config_1, _record_1, _results_1)}


def since(version: object, origin: Path) -> list[Step]:
    """The steps from that format version to today's."""
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise UserError(
            f"{origin} has format version {version}, and this release reads 1 to {FORMAT_VERSION}"
        )
    return [_STEPS[older] for older in range(version, FORMAT_VERSION)]
