"""The difference between two rows that met the same episodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from lapid_jax.errors import UserError
from lapid_jax.report.rows import Row

_DRAWN_BY = (
    "data",
    "digest",
    "name",
    "split",
    "ways",
    "shots",
    "queries",
    "classes",
    "vary",
    "source_weights",
)


class Difference(NamedTuple):
    """A mean difference, with half the width of its 95% interval."""

    mean: float
    interval: float
    over_seeds: bool
    """Whether the interval covers training too, which takes several seeds on both sides."""


def difference(ours: np.ndarray, theirs: np.ndarray, same_seeds: bool) -> Difference:
    """Between two arrays of scores, each with a row for each seed and a column for each episode.

    The variances over episodes and over seeds add, and the interval is Student's, with Satterthwaite's
    degrees of freedom. Seeds are paired if they are the same, since they then share their training tasks.
    """
    samples = [ours.mean(0) - theirs.mean(0)]
    over_seeds = min(len(ours), len(theirs)) > 1
    if over_seeds:
        samples += [ours.mean(1) - theirs.mean(1)] if same_seeds else [ours.mean(1), theirs.mean(1)]
    sizes = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    freedom = variances.sum() ** 2 / np.sum(variances**2 / (sizes - 1)) if variances.any() else 1
    return Difference(samples[0].mean(), stdtrit(freedom, 0.975) * np.sqrt(variances.sum()), over_seeds)


def _episodes(row: Row) -> tuple[object, ...]:
    """What decides which episodes were scored."""
    drawn = (str(row.first["protocol"].get(key) or "") for key in _DRAWN_BY)  # Older results lack some keys.
    return (*drawn, row.first["metric"], row.first["episodes"], row.results[0].settings["eval.seed"])


def _by_seed(row: Row) -> tuple[list[int], np.ndarray]:
    results = sorted(row.results, key=lambda result: result.settings["seed"])
    scores = np.array([result.content["episode_scores"] for result in results], float)
    return [result.settings["seed"] for result in results], scores


def paired(rows: Sequence[Row], against: Path | None) -> list[tuple[Row, Difference] | None]:
    """Each row's difference from the run `against`, or else from the first row with the same episodes."""
    scored = [row for row in rows if all(result.content["episode_scores"] for result in row.results)]
    references = scored
    if against:
        references = [
            row for row in scored if any(result.folder == against.resolve() for result in row.results)
        ]
        if not references:
            raise UserError(
                f"{against} is not among the runs, or has no score for each episode: evaluate it again"
            )
    first = {_episodes(row): row for row in reversed(references)}
    comparable = set(map(id, scored))

    def compare(row: Row) -> tuple[Row, Difference] | None:
        reference = first.get(_episodes(row), row)
        if reference is row or id(row) not in comparable:
            return None
        (our_seeds, ours), (their_seeds, theirs) = _by_seed(row), _by_seed(reference)
        return reference, difference(ours, theirs, our_seeds == their_seeds)

    return list(map(compare, rows))
