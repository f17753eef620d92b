"""Looks inside a classifier's inner loop, for the report's figures."""

import functools
from collections.abc import Callable, Iterator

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

_GAIN_TASKS = 4
_SPECTRUM_TASKS = 16
_QUERIES = 200


def _tasks(split: Split, ways: int, shots: int, queries: int, count: int) -> Iterator[Episode]:
    draw = jax.jit(lambda seed: episodes.draw_episode(jax.random.key(seed), split, ways, shots, queries))
    return (episodes.load(split.images, jax.device_get(draw(seed))) for seed in range(count))


def features_and_gains(
    classifier: Classifier, split: Split, ways: int, shots: int, weights: Weights
) -> dict[str, np.ndarray]:
    """One task's adapted query features, and the gains of several tasks if the rule generates them."""
    queries = min(_QUERIES // ways + 1, int(split.counts.min()) - shots)

    @jax.jit
    def look(weights: Weights, task: Episode) -> dict[str, PyTree]:
        fitted, gains = classifier.fit(
            weights,
            task.support,
            task.support_labels,
            ways,
            lambda _, step: optax.tree.get(step.state, "gains"),
        )
        return {"features": classifier.features(fitted, classifier.prepare(task.query)), "gains": gains}

    tasks = _tasks(split, ways, shots, queries, _GAIN_TASKS)
    first = jax.device_get(look(weights, next(tasks)))
    arrays = {"features": first["features"], "labels": np.repeat(np.arange(ways), queries)}
    if first["gains"] is not None and len(first["gains"]):
        arrays["gains"] = np.stack([first["gains"], *(look(weights, task)["gains"] for task in tasks)])
        arrays["layers"] = np.array(classifier.adapted_names(weights))
    return arrays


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

    tasks = functools.cache(lambda: list(_tasks(split, ways, shots, 0, _SPECTRUM_TASKS)))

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
