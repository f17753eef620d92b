"""Methods and settings, laid over any data set's config with `--preset NAME`. Later presets win."""

from typing import Any

_MAML = {"rule.name": "sgd", "model.head": "learned"}
_FINETUNE = {"rule.name": "sgd", "rule.steps": 100, "eval.rates": (0.001, 0.003, 0.01, 0.03, 0.1)}
_SUPERVISED = {
    "problem": "supervised",
    "model.norm": "frozen",
    "model.adapt": ("head/*",),
    "data.augment": True,
    "train.meta_batch": 2,
    "train.learning_rate": 0.001,
    "train.weight_decay": 0.05,
}
_MODGRAD = {
    "rule.name": "modgrad",
    "rule.steps": 1,
    "rule.learning_rate": 0.1,
    "model.head": "learned",
    "train.learning_rate": 0.001,
    "train.meta_batch": 3,
    "train.log_spectra": True,
}
_WRN = {"model.name": "wrn28_10", "data.image_size": 80, "data.augment": True}
# Chosen on CIFAR-FS's validation classes, for Conv-4.
_RECIPE = {
    "model.filters": 64,
    "model.activation": "gelu",
    "model.head": "cosine",
    "model.adapt": ("backbone/block4/*", "head/*"),
    "rule.learning_rate": 0.3,
    "data.augment": True,
    "train.muon": 14.0,
    "train.validate_every": 1500,
    "eval.val_episodes": 300,
    "eval.views": 6,
}

PRESETS: dict[str, dict[str, Any]] = {
    "recipe": _RECIPE,
    # FC100's validation score stops rising early.
    "recipe_fc100": _RECIPE | {"train.steps": 6000, "train.validate_every": 1000},
    # A mirrored character is another character.
    "recipe_omniglot": _RECIPE
    | {"data.augment": False, "data.warp": 0.5, "model.adapt": ("head/*",), "episode.queries": 4}
    | {"train.ways": 20, "train.meta_batch": 1, "train.steps": 20000, "train.validate_every": 4000}
    | {"eval.views": 5, "eval.val_episodes": 1000, "eval.episodes": 2000},
    # The LA-PID paper's settings. Its meta-batch is 4 for 1 shot and 2 for 5 shots.
    # With 1 / 5 shots they give 53.1 / 71.5 on CIFAR-FS, and 34.1 / 47.9 on FC100, scored with model.norm=support.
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
    "released": {"protocol": "released", "model.norm": "batch"},
    "lapid": {"rule.name": "lapid"},
    "lapid++": {"rule.name": "lapid", "rule.accumulate": False},
    "lapid_no_d": {"rule.name": "lapid", "rule.terms": "pi"},
    "lapid_no_i": {"rule.name": "lapid", "rule.terms": "pd"},
    "lapid_p": {"rule.name": "lapid", "rule.terms": "p"},
    "lapid_weights_only": {"rule.name": "lapid", "rule.inputs": ("weight_mean", "weight_variance")},
    "lapid_gradients_only": {"rule.name": "lapid", "rule.inputs": ("gradient_mean",)},
    "lapid_random_init": {"rule.name": "lapid", "train.learn_init": False},
    "random_init": _MAML | {"train.learn_init": False, "train.steps": 0},
    "maml": _MAML,
    "fomaml": _MAML | {"rule.first_order": True},
    "maml++": _MAML | {"rule.name": "layer_rates", "train.multi_step_loss": 0.15},
    "meta_sgd": _MAML | {"rule.name": "meta_sgd"},
    "alfa": _MAML | {"rule.name": "alfa"},
    "anil": _MAML | {"model.adapt": ("head/*",)},
    # As released: one step on the last two blocks of a 64-filter Conv-4.
    "modgrad": _MODGRAD | {"model.filters": 64, "model.adapt": ("backbone/block[34]*", "head/*")},
    "modgrad_resnet34": _MODGRAD
    | {"model.name": "resnet34", "data.image_size": 224, "data.augment": True}
    | {"model.adapt": ("backbone/block4_2/*", "head/*")},
    # Give it a model.init_from that was trained with `--preset pretrain --preset wrn`.
    "modgrad_wrn": _MODGRAD | _WRN | {"model.adapt": ("backbone/block3_3/*", "head/*")},
    "wrn": _WRN,
    "protonet": {"rule.name": "sgd", "rule.steps": 0, "model.head": "prototype", "model.adapt": ("head/*",)},
    "pretrain": _SUPERVISED | {"rule.name": "sgd", "rule.steps": 0, "model.head": "cosine"},
    "baseline": _SUPERVISED | _FINETUNE | {"model.head": "zero"},
    "baseline++": _SUPERVISED | _FINETUNE | {"model.head": "cosine"},
    # For `lapid evaluate` on a MAML run.
    "finetune": _FINETUNE,
}
