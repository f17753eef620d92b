"""Methods and other settings, laid over any config with `--preset NAME`, and what a run is called."""

from collections.abc import Mapping
from typing import NamedTuple

from lapid_jax.settings import Values


class Method(NamedTuple):
    """A choice of settings that has a name."""

    title: str
    marks: Values
    """What makes a run this method: for each key a value, or a test of it."""
    usual: Mapping[str, object] = {}
    """What its preset sets besides the marks' values."""

    @property
    def preset(self) -> Values:
        """What `--preset` sets."""
        return {key: mark for key, mark in self.marks.items() if not callable(mark)} | dict(self.usual)

    def describes(self, values: Values) -> bool:
        """Whether a run has all the marks."""
        return all(
            key in values and (mark(values[key]) if callable(mark) else values[key] == mark)
            for key, mark in self.marks.items()
        )


def _all_begin(prefix: str) -> object:
    return lambda names: all(name.startswith(prefix) for name in names)


_LAPID, _SGD = {"rule.name": "lapid"}, {"rule.name": "sgd"}
_LEARNED_HEAD, _HEAD_ALONE = {"model.head": "learned"}, {"model.adapt": ("head/*",)}
_FINETUNE = _SGD | {"rule.steps": 100, "eval.rates": (0.001, 0.003, 0.01, 0.03, 0.1)}
_GENERATOR = "rule/generator/*"
_SUPERVISED = {"problem": "supervised"}
_PRETRAINING = _HEAD_ALONE | {
    "model.norm": "frozen",
    "data.augment": True,
    "train.meta_batch": 2,
    "train.learning_rate": 0.001,
    "train.weight_decay": 0.05,
}
_MODGRAD = _LEARNED_HEAD | {
    "rule.name": "modgrad",
    "rule.steps": 1,
    "rule.learning_rate": 0.1,
    "train.learning_rate": 0.001,
    "train.meta_batch": 3,
    "train.log_spectra": True,
}
# As released: one step on the last two blocks of a 64-filter Conv-4.
_MODGRAD_CONV4 = _MODGRAD | {"model.filters": 64, "model.adapt": ("backbone/block[34]*", "head/*")}
_IMAML = {"rule.steps": 16, "rule.learning_rate": 0.1, "rule.proximal": 0.5, "adjoint.iterations": 5}
_WRN = {"model.name": "wrn28_10", "data.image_size": 80, "data.augment": True}
_CONV4 = {
    "model.filters": 64,
    "model.activation": "gelu",
    "data.augment": True,
    "train.muon": 14.0,
    "eval.val_episodes": 300,
    "eval.views": 6,
}
# Chosen on CIFAR-FS's validation classes.
_RECIPE = _CONV4 | {
    "model.readouts": ("3x4", "4x2"),
    "model.norm": "running",
    "model.head": "least_squares",
    "model.adapt": ("head/*",),
    "rule.learning_rate": 0.5,
    "rule.wide": True,
    "rule.inputs": (
        "gradient_contrast",
        "gradient_log_norm",
        "gradient_cosine",
        "weight_cosine",
        "weight_norm",
        "loss",
    ),
    "data.jitter": 0.3,
    "train.queries": 11,
    "train.folds": 5,
    "train.fewer_shots": True,
    "train.turn_loss": 0.5,
    "train.weight_decay": 0.1,
    "train.validate_every": 1500,
}
# Better where new classes are unlike the training ones, by FC100's and Flowers-102's validation classes.
_LAST_BLOCK = _CONV4 | {
    "model.head": "zero",
    "model.adapt": ("backbone/block4/*", "head/*"),
    "rule.wide": True,
}

# A run is the first of these that describes it.
METHODS = {
    "pretrain": Method(
        "Pre-training + class means",
        _SUPERVISED | {"rule.steps": 0},
        _PRETRAINING | _SGD | {"model.head": "cosine"},
    ),
    "baseline++": Method("Baseline++", _SUPERVISED | {"model.head": "cosine"}, _PRETRAINING | _FINETUNE),
    "baseline": Method("Baseline", _SUPERVISED, _PRETRAINING | _FINETUNE | {"model.head": "zero"}),
    "random_init": Method(
        "Random Init", _SGD | {"train.learn_init": False}, _LEARNED_HEAD | {"train.steps": 0}
    ),
    "protonet": Method("ProtoNet", {"rule.steps": 0, "model.head": "prototype"}, _SGD | _HEAD_ALONE),
    "class_means": Method("Class means", {"rule.steps": 0, "model.head": "cosine"}, _SGD | _HEAD_ALONE),
    "imaml": Method("iMAML", {"adjoint.name": "implicit"}, _SGD | _LEARNED_HEAD | _IMAML),
    "reptile": Method(
        "Reptile",
        {"estimator.name": "reptile"},
        _SGD | _LEARNED_HEAD | {"rule.steps": 10, "rule.learning_rate": 0.1},
    ),
    "lapid_random_init": Method("LA-PID + Random Init", _LAPID | {"train.learn_init": False}),
    "lapid_constant": Method(
        "LA-PID without its generator",
        _LAPID | {"model.fixed": lambda patterns: _GENERATOR in patterns},
        {"model.fixed": (_GENERATOR,)},
    ),
    "lapid++": Method("LA-PID++", _LAPID | {"rule.accumulate": False}),
    "lapid_p": Method("LA-PID without I and D", _LAPID | {"rule.terms": "p"}),
    "lapid_no_d": Method("LA-PID without D", _LAPID | {"rule.terms": "pi"}),
    "lapid_no_i": Method("LA-PID without I", _LAPID | {"rule.terms": "pd"}),
    "lapid_weights_only": Method(
        "LA-PID, weight inputs",
        _LAPID | {"rule.inputs": _all_begin("weight")},
        {"rule.inputs": ("weight_mean", "weight_variance")},
    ),
    "lapid_gradients_only": Method(
        "LA-PID, gradient inputs",
        _LAPID | {"rule.inputs": _all_begin("gradient")},
        {"rule.inputs": ("gradient_mean",)},
    ),
    "lapid": Method("LA-PID", _LAPID),
    "pid": Method("PID, fixed gains", {"rule.name": "pid"}),
    "finetune": Method("MAML + Finetune", _SGD | {"eval.rates": bool}, _FINETUNE),
    "anil": Method("ANIL", _SGD | {"model.adapt": _all_begin("head/")}, _LEARNED_HEAD | _HEAD_ALONE),
    "fomaml": Method("First-order MAML", _SGD | {"rule.first_order": True}, _LEARNED_HEAD),
    "maml": Method("MAML", _SGD, _LEARNED_HEAD),
    "maml++": Method("MAML++", {"rule.name": "layer_rates"}, _LEARNED_HEAD | {"train.multi_step_loss": 0.15}),
    "meta_sgd": Method("Meta-SGD", {"rule.name": "meta_sgd"}, _LEARNED_HEAD),
    "alfa": Method("ALFA", {"rule.name": "alfa"}, _LEARNED_HEAD),
    "modgrad_pid": Method("ModGrad + PID", {"rule.name": "modgrad", "rule.then_pid": True}, _MODGRAD_CONV4),
    "modgrad": Method("ModGrad", {"rule.name": "modgrad"}, _MODGRAD_CONV4),
}
PROTOCOLS: dict[str, Values] = {"released": {"protocol": "released", "model.norm": "batch"}}
"""These say how to sample and score, so they leave a config's own preset in place."""
PRESETS: dict[str, Values] = {
    "recipe": _RECIPE,
    "recipe_last_block": _LAST_BLOCK,
    # FC100's validation score stops rising early.
    "recipe_fc100": _LAST_BLOCK | {"train.steps": 3000, "train.validate_every": 1000},
    # A mirrored or turned character is another character.
    "recipe_omniglot": _RECIPE
    | {"data.augment": False, "data.jitter": 0.0, "data.warp": 0.5, "train.turn_loss": 0.0}
    | {"model.readouts": ("3x3", "4x1"), "episode.queries": 4, "train.queries": 4}
    | {"train.ways": 20, "train.meta_batch": 1, "train.steps": 10000, "train.validate_every": 5000}
    | {"eval.views": 5, "eval.val_episodes": 1000, "eval.episodes": 2000},
    # The LA-PID paper's settings. Its meta-batch is 4 for 1 shot and 2 for 5 shots.
    "paper": {
        "episode.queries": 15,
        "model.head": "learned",
        "model.norm": "batch",
        "model.adapt": ("*/kernel", "head/*"),
        "rule.generated": "id",
        "rule.inputs": ("weight_mean", "weight_variance", "gradient_mean"),
        "rule.learning_rate": 0.01,
        "data.augment": False,
        "train.steps": 15000,
        "train.learning_rate": 0.01,
        "train.final_learning_rate": 5e-4,
        "train.clip_norm": 0.0,
        "train.validate_every": 500,
        "eval.val_episodes": 600,
    },
    # The settings of ModGrad's supplement: 100,000 episodes, 3 a step, with Adam at a fixed rate.
    "supplement": {
        "episode.queries": 15,
        "model.norm": "batch",
        "data.augment": False,
        "train.steps": 33334,
        "train.learning_rate": 0.001,
        "train.final_learning_rate": 0.001,
        "train.validate_every": 1000,
    },
    "modgrad_resnet34": _MODGRAD
    | {"model.name": "resnet34", "data.image_size": 224, "data.augment": True}
    | {"model.adapt": ("backbone/block4_2/*", "head/*")},
    # Give it a model.init_from that was trained with `--preset pretrain --preset wrn`.
    "modgrad_wrn": _MODGRAD | _WRN | {"model.adapt": ("backbone/block3_3/*", "head/*")},
    "wrn": _WRN,
    **{name: method.preset for name, method in METHODS.items()},
    **PROTOCOLS,
}


def _method(values: Values) -> Method:
    own = Method(values["rule.name"], {"rule.name": values["rule.name"]})
    return next((method for method in METHODS.values() if method.describes(values)), own)


def method_name(trained: Values, scored: Values) -> str:
    """What a result is called. Weights that are scored by another method do not take its name."""
    before, after = _method(trained), _method(scored)
    same_rule = trained["rule.name"] == scored["rule.name"]
    if (same_rule and before == after) or (before, after) == (METHODS["maml"], METHODS["finetune"]):
        return after.title
    marks = sorted({"rule.name", *before.marks, *after.marks} & scored.keys())
    changed = [f"{key}={scored[key]}" for key in marks if key in trained and trained[key] != scored[key]]
    return f"{before.title}, scored with {', '.join(changed)}"
