"""The score of a trained run."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from lapid_jax import run_folder
from lapid_jax.config import flatten, override
from lapid_jax.errors import UserError, choose
from lapid_jax.files import absolute
from lapid_jax.problems import PROBLEMS, Problem, Weights
from lapid_jax.training import runtime
from lapid_jax.training.scoring import Scorer
from lapid_jax.training.trained import Trained, load_trained, shapes_of

_OVERLAP_WITH_IMAGENET = ("mini_imagenet", "tiered_imagenet", "cub")
# Changing these would feed the learned rule something other than it was trained on.
_SETTLED = (
    "problem",
    "model.name",
    "model.filters",
    "model.activation",
    "model.hidden",
    "model.init_from",
    "rule.inputs",
    "rule.terms",
    "rule.generated",
)

log = logging.getLogger(__name__)


def ensemble_size(config: ConfigDict) -> int:
    """How many of the best checkpoints vote."""
    return config.eval.models or (5 if config.protocol == "released" else 1)


def make_problem(config: ConfigDict, history: Mapping[str, Any], splits: tuple[str, ...]) -> Problem:
    """The config's problem, with the classes that the weights have seen kept out of its scores."""
    problem = choose("problem", config.problem, PROBLEMS)(config, history["seen"], splits)
    if problem.extra_steps != config.eval.extra_steps:
        raise UserError("eval.extra_steps is for reinforcement learning; evaluate with a larger rule.steps")
    return problem


def _best_rate(config: ConfigDict, trained: Trained, models: list[Weights]) -> float:
    if jax.tree.leaves(models[0]["rule"]):
        raise UserError("eval.rates needs a rule with nothing learned, such as sgd or pid")

    def merit(rate: float) -> float:
        candidate = override(config, {"rule.learning_rate": rate})
        problem = make_problem(candidate, trained.record, ("val",))
        score = Scorer(problem, candidate, "val", every_step=False)(models, config.eval.val_episodes).mean()
        log.info("inner rate %g: validation %s %.4f", rate, problem.metric, score)
        return np.nan_to_num(score if problem.higher_is_better else -score, nan=-math.inf)

    return max(config.eval.rates, key=merit)


def score_run(config: ConfigDict, trained: Trained, like: Weights) -> dict[str, Any]:
    """The content of `results.json`, for weights shaped like `like`."""
    models = trained.models(like)[: ensemble_size(config)]
    if len(models) < ensemble_size(config):
        log.warning(
            "%d checkpoints should vote, but the run kept only %d", ensemble_size(config), len(models)
        )
    if config.eval.rates:
        config = override(config, {"rule.learning_rate": _best_rate(config, trained, models)})
    problem = make_problem(config, trained.record, (config.eval.split,))
    scores = Scorer(problem, config, config.eval.split, every_step=True)(models, config.eval.episodes)
    scores[np.isinf(scores)] = np.nan
    means, last = scores.mean(0).tolist(), config.rule.steps
    steps = len(means) - len(problem.references)
    diverged = int(np.isnan(scores).any(1).sum())
    results = {
        problem.metric: means[last],
        "ci95": float(1.96 * scores[:, last].std(ddof=1) / math.sqrt(len(scores))),
        "episodes": len(scores),
        **({"diverged": diverged} if diverged else {}),
        "per_step": means[:steps],
        **dict(zip(problem.references, means[steps:], strict=True)),
        "metric": problem.metric,
        "protocol": {
            "name": config.protocol,
            "split": config.eval.split,
            "models": len(models),
            "digest": "",
            "data": config.data.name,
            "shots": config.episode.shots,
            **problem.protocol,
            "pretrained": trained.record["pretrained"],
            "contaminated": problem.protocol.get("contaminated", False)
            or (bool(trained.record["pretrained"]) and config.data.name in _OVERLAP_WITH_IMAGENET),
        },
        "trained_steps": trained.record["step"],
        "chosen": trained.record["best"][: len(models)],
        "train_seconds": trained.record["elapsed_seconds"],
        "peak_memory_mb": trained.record["peak_memory_mb"],
        "parameters": sum(
            leaf.size
            for leaf in jax.tree.leaves([p for n, p in models[0].items() if n not in ("stats", "classes")])
        ),
        "hardware": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "config": run_folder.stored_form(config),
    }
    return json.loads(json.dumps(results), parse_constant=lambda nan: None)  # JSON has no NaN.


def evaluation_config(trained: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A run's config with the changes that an evaluation may make. `seed` picks the episodes."""
    config = override(
        trained, {"eval.seed" if key == "seed" else key: v for key, v in flatten(changes).items()}
    )
    if config.data.name != trained.data.name and "data.path" not in flatten(changes):
        config.data.path = ""
    config.data.path = absolute(config.data.path)
    for key in run_folder.differences(trained, config):
        if key in _SETTLED or key.startswith("train."):
            raise UserError(f"{key} is settled by training, and cannot change in an evaluation")
    return config


def evaluate(run: str | Path, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Scores a run folder or an exported file, and saves the result in a finished run's folder.

    Args:
        run: What `train` or `export` wrote.
        changes: Config keys to change, such as `episode.shots`, `rule.steps`, or `data.name` and `data.path`.

    Returns:
        The results, in the form of `results.json`.
    """
    runtime.start(tasks=64)
    with runtime.together():
        trained = load_trained(run)
        # Unless the caller vouches for a run's own code, the score must not replace the stored one.
        unchecked = {"code": "unchecked"} if trained.config.code else {}
        config = evaluation_config(trained.config, unchecked | flatten(changes or {}))
        # The rule's tables have a row for each step of training, however many steps are taken now.
        as_trained = override(config, {"rule.steps": trained.config.rule.steps})
        like = shapes_of(make_problem(as_trained, trained.record, ()).init)
        like.pop("classes", None)
        if jax.tree.leaves(like["rule"]) and config.rule.learning_rate != trained.config.rule.learning_rate:
            raise UserError(
                "this rule has learned its rates, so rule.learning_rate cannot change in an evaluation"
            )
    with runtime.precision(config.precision):
        results = score_run(config, trained, like)
    if runtime.is_leader() and Path(run).is_dir() and trained.record["step"] == config.train.steps:
        path = run_folder.results_path(Path(run), trained.config, config)
        if (
            path.exists()
            and run_folder.read_json(path)["protocol"]["digest"] != results["protocol"]["digest"]
        ):
            # The same settings on images that have since changed.
            path = Path(
                run, run_folder.EVALUATIONS, f"{path.stem}-data-{results['protocol']['digest'][:8]}.json"
            )
        try:
            run_folder.write_json(path, results)
        except OSError as error:
            log.warning("the result was not saved: %s", error)
    return results
