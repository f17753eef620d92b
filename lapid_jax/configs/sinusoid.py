"""Sinusoid regression from 10 points, as in Finn et al. (2017).

lapid train --config sinusoid

Gives an MSE of 0.017 ± 0.004, after 84 s on 1 CPU core.
"""


def get_config() -> dict[str, object]:
    return {
        "problem": "regression",
        "data": {"name": "sinusoid"},
        "episode": {"shots": 10, "queries": 10},
        "model": {"name": "perceptron", "hidden": (40, 40)},
        "rule": {"learning_rate": 0.003},
        "train": {
            "steps": 30000,
            "meta_batch": 25,
            "log_every": 500,
            "validate_every": 2000,
            "checkpoint_every": 10000,
        },
        # ModGrad diverges on a squared error without it.
        "fallback": {"rule.context_limit": 1.0},
    }
