"""The shapes that are timed, and the check that both frameworks compute the same thing."""

import itertools
from typing import NamedTuple


class Case(NamedTuple):
    model: str
    size: int
    ways: int
    shots: int
    order: int

    @property
    def tasks(self):
        return 4 if self.shots == 1 else 2

    def __str__(self):
        return f"{self.model}-{self.size}px-{self.ways}way-{self.shots}shot-order{self.order}"

    def changes(self):
        """To the `glyphs` config. Speed does not depend on what the images show."""
        return {
            "data.image_size": self.size,
            "data.channels": 3,
            "episode.ways": self.ways,
            "episode.shots": self.shots,
            "episode.queries": 15,
            "model.name": self.model,
            "model.head": "zero",
            "rule.first_order": self.order == 1,
            "rule.learning_rate": 0.01,
            "train.meta_batch": self.tasks,
        }


CASES = [Case("conv4", *shape) for shape in itertools.product((32, 84), (5, 20), (5, 1), (2, 1))]
CASES += [Case("resnet12", size, 5, 5, 2) for size in (32, 84)]


def disagreement(model, order, variant="eager"):
    """The relative differences of the loss and of the worst array's meta-gradient, in float64."""
    import jax
    import numpy as np
    import torch
    from pytorch_lapid import Learner

    from lapid_jax.config import load_config
    from lapid_jax.problems import PROBLEMS
    from lapid_jax.training.checkpoints import named_arrays

    small = {"model.filters": 4, "episode.queries": 3, "data.mean": 0, "data.std": 1}
    problem = PROBLEMS["classification"](
        load_config("glyphs", Case(model, 20, 3, 2, order).changes() | small)
    )
    random = np.random.default_rng(0)
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        # Noise wakes the generator's zero layer, and breaks the ties of blank pixels.
        weights = jax.tree.map(
            lambda w: w + random.normal(0, 0.1, w.shape), jax.jit(problem.init)(jax.random.key(0))
        )
        task = problem.tasks["train"].draw(jax.random.key(0))
        support, query = (
            random.uniform(0, 255, (len(rows), 20, 20, 3)) for rows in (task.support, task.query)
        )
        task = task._replace(support=support, query=query)
        loss, grads = jax.jit(jax.value_and_grad(lambda w: problem.loss(w, task, 0.0)[0]))(weights)
    learner = Learner(named_arrays(jax.device_get(weights)), 3, variant, order == 1)
    images = [torch.tensor(x / 255).permute(0, 3, 1, 2) for x in (support, query)]
    labels = [torch.tensor(np.asarray(y)).long() for y in (task.support_labels, task.query_labels)]
    their_loss, *theirs = learner.loss_and_gradients([(images[0], labels[0], images[1], labels[1])])
    errors = []
    for ours, other in zip(named_arrays(jax.device_get(grads)).values(), theirs, strict=True):
        other = (other.permute(2, 3, 1, 0) if other.ndim == 4 else other).numpy()
        errors.append(np.linalg.norm(ours - other) / np.linalg.norm(other))
    return abs(float(loss) / their_loss.item() - 1), float(max(errors))
