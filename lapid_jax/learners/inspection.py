"""Looks inside a classifier's inner loop, for the log and the report's figures."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
import optax

from lapid_jax import spectra
from lapid_jax.data import episodes
from lapid_jax.data.episodes import Episode
from lapid_jax.data.store import Split
from lapid_jax.inner_loop import InnerStep
from lapid_jax.learners.classifier import Classifier, Fitted
from lapid_jax.weights import PyTree, Weights

_SPECTRUM_TASKS = 16
_QUERIES = 200


def first_tasks(draw: Callable[[jax.Array], Episode], split: Split, count: int) -> list[Episode]:
    """The same few tasks every time, with their images."""
    numbered = jax.jit(lambda seed: draw(jax.random.key(seed)))
    return [episodes.load(split.images, jax.device_get(numbered(seed))) for seed in range(count)]


def _tasks(split: Split, ways: int, shots: int, queries: int, count: int) -> list[Episode]:
    return first_tasks(lambda key: episodes.draw_episode(key, split, ways, shots, queries), split, count)


class Inspector:
    """Runs a classifier on a few fixed tasks. Its methods share one compiled program."""

    def __init__(self, classifier: Classifier, ways: int, shots: int) -> None:
        def report(fitted: Fitted, step: InnerStep) -> dict[str, jax.Array]:
            found = {name: optax.tree.get(step.state, name) for name in ("gains", "saturation")}
            return {name: value for name, value in found.items() if value is not None}

        self._classifier, self._ways, self._shots = classifier, ways, shots
        self._fit = jax.jit(
            lambda weights, images, labels: classifier.fit(weights, images, labels, ways, report)
        )

    def _reports(self, tasks: Sequence[Episode], weights: Weights) -> dict[str, np.ndarray]:
        """What the rule's state says at each step of each task. Nothing, unless it generates gains."""
        if not (self._classifier.adaptation.steps and jax.tree.leaves(weights["rule"])):
            return {}
        reports = (self._fit(weights, task.support, task.support_labels)[1] for task in tasks)
        first = next(reports)
        return jax.tree.map(lambda *rows: np.stack(rows), first, *reports) if first else {}

    def response(self, tasks: Sequence[Episode], weights: Weights) -> dict[str, float]:
        """Whether the generator responds to the task."""
        reports = self._reports(tasks, weights)
        if "gains" not in reports or not np.isfinite(reports["gains"]).all():
            return {}
        gains = reports["gains"]
        line = {"gains/spread": float(spread(gains)[gains.any(0)].mean())}
        return line | (
            {"gains/saturation": float(reports["saturation"].mean())} if "saturation" in reports else {}
        )

    def arrays(self, split: Split, tasks: Sequence[Episode], weights: Weights) -> dict[str, np.ndarray]:
        """One task's adapted query features, and the gains of `tasks` if the rule generates them."""
        classifier, ways = self._classifier, self._ways
        queries = min(_QUERIES // ways + 1, int(split.counts.min()) - self._shots)
        task = _tasks(split, ways, self._shots, queries, 1)[0]
        fitted = self._fit(weights, task.support, task.support_labels)[0]
        encode = jax.jit(lambda fitted, images: classifier.features(fitted, classifier.prepare(images)))
        arrays = {
            "features": np.asarray(encode(fitted, task.query)),
            "labels": np.repeat(np.arange(ways), queries),
        }
        if (gains := self._reports(tasks, weights).get("gains")) is not None:
            arrays |= {"gains": gains, "layers": np.array(classifier.adapted_names(weights))}
        return arrays


def spread(gains: np.ndarray) -> np.ndarray:
    """Each gain's standard deviation between tasks, the first axis, as a share of its mean size."""
    sizes = np.abs(gains).mean(0)
    return gains.std(0) / np.where(sizes > 0, sizes, 1)


def spectrum_watch(
    classifier: Classifier, split: Split, ways: int, shots: int
) -> Callable[[Weights], dict[str, float]]:
    """Measures the first inner step's gradient and update, on the same few tasks each time.

    The moments are means over the backbone's adapted kernels. `spectrum/task/…` are of each task's
    matrix, and `spectrum/average/…` of the matrix averaged over tasks, as in ModGrad's supplement.
    """

    def matrices(fitted: Fitted, step: InnerStep) -> dict[str, list[jax.Array]]:
        names = [n for n, g in step.grads.items() if n.startswith("backbone/") and g.ndim > 1]
        trees = {
            "gradient": step.grads,
            "update": jax.tree.map(jax.numpy.subtract, step.updated, step.params),
        }
        return {kind: [tree[n].reshape(-1, tree[n].shape[-1]) for n in names] for kind, tree in trees.items()}

    @jax.jit
    def first_step(weights: Weights, task: Episode) -> PyTree:
        _, steps = classifier.fit(weights, task.support, task.support_labels, ways, matrices, task.noise)
        return jax.tree.map(lambda x: x[0], steps)

    tasks = functools.cache(lambda: _tasks(split, ways, shots, 0, _SPECTRUM_TASKS))

    def watch(weights: Weights) -> dict[str, float]:
        stacked = jax.tree.map(lambda *x: np.stack(x), *(first_step(weights, task) for task in tasks()))
        line = {}
        for kind, layers in stacked.items():
            if not layers or not all(np.isfinite(layer).all() for layer in layers):
                return {}
            for pooling, group in (("task", layers), ("average", [x.mean(0, keepdims=True) for x in layers])):
                values = np.mean([spectra.moments(spectra.spectrum(layer)) for layer in group], (0, 2))
                for moment, value in zip(("mean", "variance"), values.tolist(), strict=True):
                    line[f"spectrum/{pooling}/{kind}/{moment}"] = value
        return line

    return watch
