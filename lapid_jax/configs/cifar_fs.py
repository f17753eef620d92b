"""CIFAR-FS, 5-way 5-shot, from CIFAR-100.

lapid train --config cifar_fs --config.data.path=PATH

With eval.views=1 it gives 78.4 ± 0.7, and 63.5 ± 0.9 with 1 shot, after about an hour on 1 CPU core.
"""


def get_config() -> dict[str, object]:
    return {
        "preset": "recipe",
        "data": {
            "name": "cifar_fs",
            "image_size": 32,
            "mean": (0.5071, 0.4865, 0.4409),
            "std": (0.2673, 0.2564, 0.2762),
        },
        "episode": {"shots": 5},
        "train": {"steps": 15000, "meta_batch": 2},
    }
