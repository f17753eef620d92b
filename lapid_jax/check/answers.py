"""Whether the default device gives the right answers."""

from pathlib import Path

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from lapid_jax import backend
from lapid_jax.config import load_config
from lapid_jax.data.glyphs import glyph_classes
from lapid_jax.predict import learn
from lapid_jax.problems import PROBLEMS
from lapid_jax.training import load_trained, train

Finding = dict[str, object]
"""What a part found, with `"passed"`."""

# Of the meta-gradient's relative error. A rounding that changes a pooling's winner moves it far more than itself.
_TOLERANCES = {"float32": 0.002, "tensorfloat32": 0.1, "bfloat16": 0.3}
_SMALL = {"data.image_size": 16, "model.filters": 16, "model.activation": "gelu", "rule.steps": 2}
_STEPS = 120
# At a constant rate, a run that is made longer is the one that was long from the start.
_SHORT = _SMALL | {
    "rule.learning_rate": 0.1,
    "train.meta_batch": 2,
    "train.final_learning_rate": 0.003,
    "train.validate_every": _STEPS,
    "eval.val_episodes": 20,
    "eval.episodes": 200,
}


def agreement() -> Finding:
    """A second-order meta-gradient at each precision, against float64 on the CPU."""
    config = load_config("glyphs", _SMALL)
    problem, key = PROBLEMS[config.problem](config), jax.random.key(0)
    tasks = problem.tasks["train"]
    weights, drawn = jax.device_get(jax.jit(lambda key: (problem.init(key), tasks.draw(key)))(key))
    task = tasks.load(tasks.store, drawn)

    def gradient(dtype: type) -> np.ndarray:
        loss = jax.tree_util.Partial(problem.loss, task=task, progress=0.0)  # type: ignore[arg-type]
        flat = jax.jit(lambda w: ravel_pytree(jax.grad(loss, has_aux=True)(w)[0])[0])
        return np.asarray(flat(jax.tree.map(lambda x: x.astype(dtype), weights)))

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]), backend.using("cpu"):
        truth = gradient(np.float64)
    errors, platform = {}, jax.default_backend()
    for precision in backend.PRECISIONS.get(platform, ["float32"]):
        with backend.at_precision(platform, precision):
            errors[precision] = float(np.linalg.norm(gradient(np.float32) - truth) / np.linalg.norm(truth))
    passed = all(error < _TOLERANCES[precision] for precision, error in errors.items())
    return {"passed": passed, "relative_error": {name: float(f"{x:.2g}") for name, x in errors.items()}}


def training(run: Path) -> Finding:
    """A short run on glyphs, where chance is 0.2."""
    results = train(load_config("glyphs", _SHORT | {"train.steps": _STEPS}), run)
    accuracy = results["per_step"][-1] or 0.0
    return {"passed": accuracy > 0.6, "accuracy": round(accuracy, 3), "computed": results["computed"]}


def resuming(unbroken: Path, run: Path) -> Finding:
    """The same run, stopped one step short of its end. An accelerator's sums may vary, and the runs drift apart."""
    for steps in (_STEPS - 1, _STEPS):
        results = train(load_config("glyphs", _SHORT | {"train.steps": steps}), run)
    first, second = (ravel_pytree(load_trained(folder).arrays)[0] for folder in (unbroken, run))
    distance = float(np.linalg.norm(first - second) / np.linalg.norm(first))
    passed = results["trained_steps"] == _STEPS and distance < 0.2
    return {"passed": passed, "relative_distance": float(f"{distance:.2g}")}


def prediction(run: Path) -> Finding:
    """`predict` with that run, on five classes that it has not seen."""
    seen = {name for names in load_trained(run).record["seen"].values() for name in names}
    unseen = [item for item in glyph_classes().items() if item[0] not in seen]
    classes = dict(unseen[:: len(unseen) // 5][:5])
    predictor = learn({name: pictures[:1] for name, pictures in classes.items()}, run)
    right = [p.label == name for name, pictures in classes.items() for p in predictor.classify(pictures[1:])]
    return {"passed": bool(np.mean(right) > 0.5), "accuracy": round(float(np.mean(right)), 3)}
