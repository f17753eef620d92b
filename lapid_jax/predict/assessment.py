"""What the examples say about a classifier, when each in turn is left out and then classified."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

from lapid_jax.data.episodes import UNUSED

_FOLDS, _FEW_FOLDS, _MANY_EXAMPLES = 5, 2, 5000
_CALIBRATING_EXAMPLES = 2000
# An example is suspect where another class is likely, and this many times as likely as its own.
_SUSPECT_ODDS, _SUSPECT_PROBABILITY = 10, 0.5
_CONFUSED_SHARE = 0.15


class Confusion(NamedTuple):
    """Two classes that are taken for each other."""

    first: str
    second: str
    mistakes: int
    examples: int


class Suspect(NamedTuple):
    """An example that looks like another class than its own."""

    example: str
    """Its file, or its place among the arrays of its class."""
    label: str
    likelier: str
    probability: float


class Assessment(NamedTuple):
    """From the classes that have two different examples or more."""

    accuracy: float
    """With each class counting the same. Fewer examples were learned from than there are, so it tends to be low."""
    interval: tuple[float, float]
    """Wilson's, at 95%."""
    examples: int
    classes: int
    """How many were tested."""
    confusions: list[Confusion]
    suspects: list[Suspect]
    low_match: float
    """One in twenty of the examples matched its class less well than this."""


class LeftOut(NamedTuple):
    """The examples that were left out, by their places in the support set, with what was made of each."""

    places: np.ndarray
    logits: np.ndarray
    matches: np.ndarray


def folds_of(labels: np.ndarray, digests: Sequence[bytes]) -> np.ndarray:
    """Each example's fold. Repeats of a picture share one, and a class's only picture is `UNUSED`."""
    ranks: dict[int, dict[bytes, int]] = collections.defaultdict(dict)
    for digest, label in sorted(zip(digests, labels.tolist(), strict=True)):  # Whatever order they came in.
        ranks[label].setdefault(digest, len(ranks[label]))
    count = _FOLDS if len(labels) <= _MANY_EXAMPLES else _FEW_FOLDS
    pairs = zip(digests, labels.tolist(), strict=True)
    return np.array(
        [ranks[label][digest] % count if len(ranks[label]) > 1 else UNUSED for digest, label in pairs]
    )


def leave_out(
    labels: np.ndarray,
    folds: np.ndarray,
    judge: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
) -> LeftOut | None:
    """`judge(labels, places)` fits to those labels, and gives the logits and matches of the examples at `places`."""
    if 2 * len(set(labels[folds != UNUSED])) <= labels.max():
        return None  # It would say nothing of most classes.
    found = []
    for fold in range(folds.max() + 1):
        places = np.flatnonzero(folds == fold)
        found.append((places, *judge(np.where(folds == fold, UNUSED, labels), places)))
    return LeftOut(*map(np.concatenate, zip(*found, strict=True)))


def sharpening(left_out: LeftOut, labels: np.ndarray, doubt: float) -> float:
    """The likeliest factor for the logits, where its logarithm is expected to be within `doubt` of zero."""
    some = slice(None, None, math.ceil(len(left_out.places) / _CALIBRATING_EXAMPLES))
    logits, truth = left_out.logits[some], labels[left_out.places[some], None]

    def merit(log_factor: float) -> float:
        likelihoods = np.exp(np.take_along_axis(log_softmax(math.exp(log_factor) * logits, 1), truth, 1))
        # One label in a hundred may be wrong, and must not make every answer look doubtful.
        evidence = np.log(0.99 * likelihoods + 0.01 / logits.shape[1]).sum()
        return evidence - np.log1p((log_factor / doubt) ** 2)  # Cauchy's, since unusual images are far off.

    return math.exp(max(np.linspace(-3, 3, 121), key=merit))


def _wilson(share: float, count: float) -> tuple[float, float]:
    pull = 1.96**2 / count
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((share + pull / 2 - half) / (1 + pull), 0), min((share + pull / 2 + half) / (1 + pull), 1)


def _confusions(truth: np.ndarray, guesses: np.ndarray, classes: Sequence[str]) -> list[Confusion]:
    sizes, wrong = np.bincount(truth, minlength=len(classes)).tolist(), truth != guesses
    pairs = collections.Counter(map(tuple, np.sort(np.stack([truth, guesses], 1)[wrong]).tolist()))
    found = [Confusion(classes[a], classes[b], n, sizes[a] + sizes[b]) for (a, b), n in pairs.most_common()]
    return [pair for pair in found if pair.mistakes >= max(2, _CONFUSED_SHARE * pair.examples)]


def assess(
    left_out: LeftOut, factor: float, labels: np.ndarray, classes: Sequence[str], examples: Sequence[str]
) -> Assessment:
    """`factor` multiplies the logits, and `examples` names every image of the support set."""
    truth, probabilities = labels[left_out.places], softmax(factor * left_out.logits, 1)
    guesses, highest = probabilities.argmax(1), probabilities.max(1)
    shares = 1 / np.bincount(truth)[truth]
    accuracy = float(np.average(guesses == truth, weights=shares))
    own = probabilities[np.arange(len(truth)), truth]
    doubted = np.flatnonzero((highest > _SUSPECT_PROBABILITY) & (highest > _SUSPECT_ODDS * own))
    suspects = [
        Suspect(
            examples[left_out.places[row]], classes[truth[row]], classes[guesses[row]], float(highest[row])
        )
        for row in sorted(doubted, key=lambda row: own[row])
    ]
    return Assessment(
        accuracy,
        _wilson(accuracy, float(shares.sum() ** 2 / (shares**2).sum())),
        len(truth),
        len(set(truth)),
        _confusions(truth, guesses, classes),
        suspects,
        float(np.quantile(left_out.matches, 0.05)),
    )
