"""The score of a trained run."""

import json
import logging
import math
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from lapid_jax import run_folder
from lapid_jax.bucket import opened
from lapid_jax.config import declarations, differences, flatten, override
from lapid_jax.errors import UserError
from lapid_jax.files import absolute
from lapid_jax.presets import method_name
from lapid_jax.problems import PROBLEMS, Problem
from lapid_jax.records import History, Results
from lapid_jax.run_settings import Machine
from lapid_jax.settings import Change, Values
from lapid_jax.training import runtime
from lapid_jax.training.scoring import Scorer
from lapid_jax.training.trained import Trained, load_trained
from lapid_jax.weights import Weights

log = logging.getLogger(__name__)


def resolved(config: ConfigDict, changes: Values | None = None, presets: Iterable[str] = ()) -> ConfigDict:
    """`override`, with a path that means the same from any working directory."""
    config = override(config, changes, presets)
    if "path" in config.data:
        config.data.path = absolute(config.data.path)
    return config


def build_problem(config: ConfigDict, history: History, splits: tuple[str, ...] = ()) -> Problem:
    """The config's problem, for scoring and for those splits. The classes that the weights have seen are kept out."""
    needed = {*splits, config.eval.split, *(["val"] if config.eval.rates else [])}
    return PROBLEMS[config.problem](config, history["seen"], tuple(sorted(needed)))


def ensemble_size(config: ConfigDict, problem: Problem) -> int:
    """How many of the best checkpoints vote."""
    return config.eval.models or problem.ensemble


def _at_best_rate(config: ConfigDict, history: History, models: list[Weights]) -> tuple[ConfigDict, Problem]:
    if jax.tree.leaves(models[0]["rule"]):
        raise UserError("eval.rates needs a rule with nothing learned, such as sgd or pid")

    def merit(candidate: tuple[ConfigDict, Problem]) -> float:
        config, problem = candidate
        score = Scorer(problem, config, "val", every_step=False)(
            models, config.eval.val_episodes
        ).by_step.mean()
        log.info("inner rate %g: validation %s %.4f", config.rule.learning_rate, problem.metric, score)
        return np.nan_to_num(score if problem.higher_is_better else -score, nan=-math.inf)

    configs = (override(config, {"rule.learning_rate": rate}) for rate in config.eval.rates)
    return max(((candidate, build_problem(candidate, history)) for candidate in configs), key=merit)


def score_run(config: ConfigDict, problem: Problem, trained: Trained, like: Weights) -> Results:
    """The content of `results.json`, for weights shaped like `like`."""
    like, record = {name: part for name, part in like.items() if name != "classes"}, trained.record
    voters = ensemble_size(config, problem)
    models = trained.models(like, other_steps=config.rule.steps != trained.config.rule.steps)[:voters]
    if len(models) < voters:
        log.warning("%d checkpoints should vote, but the run kept only %d", voters, len(models))
    if config.eval.rates:
        config, problem = _at_best_rate(config, record, models)
    scores = Scorer(problem, config, config.eval.split, every_step=True)(models, config.eval.episodes)
    by_step = np.where(np.isinf(scores.by_step), np.nan, scores.by_step)
    final = by_step[:, config.rule.steps]
    protocol = {"name": "standard", "split": config.eval.split, "models": len(models), "digest": ""}
    protocol |= {
        "data": config.data.name,
        "shots": config.episode.shots,
        "contaminated": False,
        **problem.protocol,
    }
    protocol["contaminated"] |= bool(protocol.pop("overlaps_imagenet", False) and record["pretrained"])
    results = Results(
        metric=problem.metric,
        ci95=float(1.96 * final.std(ddof=1) / math.sqrt(len(final))),
        episodes=len(final),
        per_step=by_step.mean(0).tolist(),
        method=method_name(flatten(trained.config), flatten(config)),
        backbone=problem.backbone,
        protocol=protocol
        | {"pretrained": record["pretrained"], "pretrained_revision": record["pretrained_revision"]},
        trained_steps=record["step"],
        skipped_steps=record["skipped_steps"],
        started_afresh=record["started_afresh"],
        chosen=record["best"][: len(models)],
        train_seconds=record["elapsed_seconds"],
        peak_memory_mb=record["peak_memory_mb"],
        parameters=sum(leaf.size for leaf in jax.tree.leaves(models[0] | {"stats": None})),
        hardware=f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        versions={"trained": record["versions"], "scored": runtime.versions()},
        config=run_folder.stored_form(config),
        episode_scores=final.tolist(),
    )
    if "computed" in record:
        results["computed"] = record["computed"]
    if scores.diverged.any():
        results["diverged"] = int(scores.diverged.sum())
    means = {problem.metric: results["per_step"][config.rule.steps]}
    means |= zip(problem.references, scores.references.mean(0).tolist(), strict=True)
    return json.loads(json.dumps({**means, **results}), parse_constant=lambda nan: None)  # JSON has no NaN.


def _evaluation_config(trained: ConfigDict, changes: Values, presets: Iterable[str]) -> ConfigDict:
    """A run's config with the changes that an evaluation may make. `seed` picks the episodes."""
    changes = {"eval.seed" if key == "seed" else key: value for key, value in changes.items()}
    config = resolved(trained, changes, presets)
    if config.data.name != trained.data.name and "path" in config.data and "data.path" not in changes:
        config.data.path = ""
    if settled := _changed(trained, config, Change.NEVER, Change.GROW):
        raise UserError(f"{settled[0]} is settled by training, and cannot change in an evaluation")
    return config


def _changed(trained: ConfigDict, config: ConfigDict, *kinds: Change) -> list[str]:
    changed = {key for key, (old, _) in differences(trained, config).items() if old is not None}
    return [
        key for key, entry in declarations(config).items() if key in changed and entry.setting.change in kinds
    ]


def _save(folder: Path, trained: ConfigDict, config: ConfigDict, results: Results) -> None:
    """A stored result is never replaced. One of other images, or with no score for each episode, gets a sibling."""
    path, digest = run_folder.results_path(folder, trained, config), results["protocol"]["digest"]
    if path.exists():
        stored = run_folder.json_or_none(path) or {}
        if stored.get("protocol", {}).get("digest") != digest or not stored.get("episode_scores"):
            path = folder / run_folder.EVALUATIONS / f"{path.stem}-data-{digest[:8]}.json"
    try:
        if not path.exists():
            run_folder.write_json(path, results)
    except OSError as error:
        log.warning("the result was not saved: %s", error)


def evaluate(run: str | Path, changes: Values | None = None, presets: Iterable[str] = ()) -> Results:
    """Scores a run folder or an exported file, and saves a new result in a finished run's folder.

    Args:
        run: What `train` or `export` wrote.
        changes: Config keys to change, such as `episode.shots`, `rule.steps`, or `data.name` and `data.path`.
        presets: Names to apply before those, such as `"released"`.

    Returns:
        The results, in the form of `results.json`.
    """
    runtime.start(tasks=64)
    with opened(run) as folder:
        results = _evaluate(folder.path, changes, presets)
        try:
            folder.send()
        except UserError as error:
            log.warning("the result was not saved: %s", error)
    return results


def _evaluate(run: Path, changes: Values | None, presets: Iterable[str]) -> Results:
    with runtime.together():
        trained = load_trained(run)
        as_trained = trained.config
        # Unless the caller vouches for a run's own code, the score must not stand for the stored one.
        unchecked = {"code": "unchecked"} if as_trained.code else {}
        config = _evaluation_config(as_trained, unchecked | flatten(changes or {}), presets)
    with runtime.computing(Machine.read(config)):
        with runtime.together():
            problem = build_problem(config, trained.record)
            like = jax.eval_shape(problem.init, jax.random.key(0))
            if jax.tree.leaves(like["rule"]) and (bound := _changed(as_trained, config, Change.UNLEARNED)):
                raise UserError(f"{bound[0]} cannot change in an evaluation, since the rule is a learned one")
        results = score_run(config, problem, trained, like)
    if runtime.is_leader() and run.is_dir() and trained.record["step"] == config.train.steps:
        _save(run, as_trained, config, results)
    return results
