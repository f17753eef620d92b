"""2D navigation to a hidden goal, as in Finn et al. (2017).

lapid train --config navigation

Gives a return of −4.3 ± 0.3 after one update, from 4 minutes on 1 CPU core.
"""


def get_config() -> dict[str, object]:
    return {
        "problem": "reinforcement",
        "data": {"name": "navigation"},
        "episode": {"shots": 20, "queries": 20},
        "model": {"name": "perceptron", "hidden": (100, 100)},
        # The gradient shows the goal's direction. Only the loss, which is minus the return, shows its distance.
        "rule": {"steps": 1, "learning_rate": 0.5, "inputs": ("gradient_log_size", "loss")},
        "train": {"steps": 200, "meta_batch": 20, "task_slice": 1, "log_every": 10, "validate_every": 25},
        "eval": {"extra_steps": 2},
    }
