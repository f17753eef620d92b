"""The rule that `lapid predict` runs on pretrained features, from a folder of classes for each domain.

lapid train --config predict --config.data.path=PATH --config.data.validation=NAME --config.data.test=NAME
"""


def get_config() -> dict[str, object]:
    return {
        "problem": "features",
        "rule": {
            "steps": 24,
            "learning_rate": 1.0,
            "decay": 0.9,
            "shared": True,
            "cues": 10,
            "inputs": ("gradient_contrast", "loss"),
        },
        "train": {
            "steps": 600,
            "meta_batch": 2,
            "learning_rate": 0.02,
            "clip_norm": 1.0,
            "validate_every": 300,
        },
        "eval": {"val_episodes": 100, "episodes": 200},
    }
