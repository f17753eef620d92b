"""From a model and encoded examples to a calibrated classifier."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from lapid_jax.predict import assessment
from lapid_jax.predict.assessment import Assessment
from lapid_jax.predict.models import Model
from lapid_jax.weights import PyTree


def batch_size(model: Model) -> int:
    """Always the same, so that it compiles once and an image's result cannot depend on how many came with it."""
    return 16 if model.pretrained else int(np.clip(2**18 // model.shape.size**2, 4, 64))


class Learned(NamedTuple):
    """A model that has met its examples."""

    model: Model
    arrays: PyTree
    factor: float = 1.0
    """Calibrates the logits."""

    def logits(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of encoded images, with their matches."""
        size = batch_size(self.model)
        padded = np.pad(rows, [(0, -len(rows) % size), *[(0, 0)] * (rows.ndim - 1)])
        scored = [self.model.score(self.arrays, batch) for batch in np.split(padded, len(padded) // size)]
        logits, matches = (np.concatenate(parts)[: len(rows)] for parts in zip(*scored, strict=True))
        return self.factor * logits, matches

    def probabilities(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same as probabilities."""
        logits, matches = self.logits(rows)
        return softmax(logits, 1), matches


def fit(
    model: Model,
    rows: np.ndarray | jax.Array,
    labels: np.ndarray,
    digests: Sequence[bytes],
    classes: Sequence[str],
    examples: Sequence[str],
) -> tuple[Learned, Assessment | None]:
    """Each row has a label, the digest of its pixels and a name. With one example a class, nothing can be assessed."""

    def judge(some_labels: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        learned = Learned(model, model.fit(rows, some_labels))
        parts = np.split(places, range(1024, len(places), 1024))  # A copy of all might not fit.
        logits, matches = zip(*(learned.logits(np.asarray(rows)[part]) for part in parts), strict=True)
        return np.concatenate(logits), np.concatenate(matches)

    learned = Learned(model, model.fit(rows, labels))
    if not (left_out := assessment.leave_out(labels, assessment.folds_of(labels, digests), judge)):
        return learned, None
    factor = assessment.sharpening(left_out, labels, model.miscalibration)
    return learned._replace(factor=factor), assessment.assess(left_out, factor, labels, classes, examples)
