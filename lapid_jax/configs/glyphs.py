"""Characters drawn from fonts, 5-way 1-shot. Needs no download.

lapid train

Gives 96.3 ± 0.4, after a minute on 2 CPU cores.
"""


def get_config() -> dict[str, object]:
    return {
        "data": {"name": "glyphs", "image_size": 28, "channels": 1, "mean": (1.0,), "std": (1.0,)},
        "episode": {"queries": 5},
        "model": {"head": "zero"},
        "rule": {"learning_rate": 0.03},
        "train": {"steps": 1000, "validate_every": 250},
    }
