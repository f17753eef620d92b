"""FC100, 5-way 5-shot, from CIFAR-100.

lapid train --config fc100 --config.data.path=PATH

With eval.views=1 it gives 52.1 ± 0.7, and 36.7 ± 0.7 with 1 shot, after 16 minutes on 1 CPU core.
"""


def get_config() -> dict[str, object]:
    return {
        "preset": "recipe_fc100",
        "data": {
            "name": "fc100",
            "image_size": 32,
            "mean": (0.5071, 0.4865, 0.4409),
            "std": (0.2673, 0.2564, 0.2762),
        },
        "episode": {"shots": 5},
        "train": {"meta_batch": 2},
        # For a method that replaces the recipe.
        "fallback": {"train.steps": 15000},
    }
