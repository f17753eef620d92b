"""Checks that lapid_jax and the PyTorch learners compute the same loss and meta-gradient, in float64."""

import jax
import numpy as np
import torch
from cases import Images
from pytorch_perceptron import surrogate

from lapid_jax.config import load_config
from lapid_jax.problems import PROBLEMS
from lapid_jax.weights import named_arrays

_SMALL_IMAGES = {"model.filters": 4, "episode.queries": 3, "data.mean": 0, "data.std": 1}
_SMALL_PERCEPTRON = {"model.hidden": (6, 6), "episode.queries": 3}


def _tensor(array):
    return torch.tensor(np.asarray(array))


def _images(case, problem, weights, random):
    task = problem.tasks["train"].draw(jax.random.key(0))
    # Random pixels, since blank ones tie in max pooling.
    support, query = (
        random.uniform(0, 255, (len(rows), case.size, case.size, 3)) for rows in (task.support, task.query)
    )
    task = task._replace(support=support, query=query)
    images = [_tensor(x / 255).permute(0, 3, 1, 2) for x in (support, query)]
    labels = [_tensor(y).long() for y in (task.support_labels, task.query_labels)]
    theirs = (images[0], labels[0], images[1], labels[1])
    return lambda w: problem.loss(w, task, 0.0)[0], lambda learner: learner.loss(learner.weights, theirs)


def _sinusoid(case, problem, weights, random):
    task = problem.tasks["train"].draw(jax.random.key(0))
    theirs = _tensor(task.inputs), _tensor(task.targets)
    return lambda w: problem.loss(w, task, 0.0)[0], lambda learner: learner.loss(learner.weights, *theirs)


def _navigation(case, problem, weights, random):
    search = problem.loss
    experience, _ = jax.jit(search.collect)(weights, problem.tasks["train"].draw(jax.random.key(0)))
    inner, final = (_tensor(np.concatenate([*r[:2], np.stack(r[2:], -1)], -1)) for r in experience[:2])
    return (
        lambda w: search.loss(search.distribution(w, experience), experience),
        lambda learner: surrogate(*learner.distribution(learner.weights, inner[0], final), final),
    )


def disagreement(case, variant="eager"):
    """The largest relative difference, of the loss or of any array's meta-gradient, on a narrow model."""
    config = load_config(
        case.config, case.changes() | (_SMALL_IMAGES if isinstance(case, Images) else _SMALL_PERCEPTRON)
    )
    problem, random = PROBLEMS[config.problem](config), np.random.default_rng(0)
    losses = _images if isinstance(case, Images) else _sinusoid if case.config == "sinusoid" else _navigation
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        # Noise wakes the generator's zero layer.
        weights = jax.tree.map(
            lambda w: w + random.normal(0, 0.1, w.shape), jax.jit(problem.init)(jax.random.key(0))
        )
        our_loss, their_loss = losses(case, problem, weights, random)
        loss, grads = jax.device_get(jax.jit(jax.value_and_grad(our_loss))(weights))
    learner = case.learner(named_arrays(jax.device_get(weights)), config, variant)
    other = their_loss(learner)
    theirs = torch.autograd.grad(other, list(learner.weights.values()))
    errors = [abs(float(loss) - other.item()) / max(abs(other.item()), 1)]
    for ours, gradient in zip(named_arrays(grads).values(), theirs, strict=True):
        gradient = (gradient.permute(2, 3, 1, 0) if gradient.ndim == 4 else gradient).numpy()
        errors.append(np.linalg.norm(ours - gradient) / (np.linalg.norm(gradient) + 1e-6))
    return float(np.max(errors))
