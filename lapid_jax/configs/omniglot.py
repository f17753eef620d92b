"""Omniglot, 5-way 1-shot, on the split of Vinyals et al.

lapid train --config omniglot --config.data.path=PATH

With eval.views=1 it gives 98.4 ± 0.2, and 99.6 ± 0.1 with 5 shots, after 15 minutes on 1 CPU core.
"""


def get_config() -> dict[str, object]:
    return {
        "preset": "recipe_omniglot",
        "data": {
            "name": "omniglot",
            "image_size": 28,
            "channels": 1,
            "mean": (1.0,),
            "std": (1.0,),
            "rotations": True,
        },
        # For a method that replaces the recipe.
        "fallback": {
            "episode": {"queries": 5},
            "model": {"head": "zero", "filters": 64},
            "rule": {"learning_rate": 0.03},
            "train": {"steps": 6000, "validate_every": 1000},
        },
    }
