"""tiered-ImageNet, 5-way 5-shot.

lapid train --config tiered_imagenet --config.data.path=PATH

It has not been run at full length.
"""


def get_config() -> dict[str, object]:
    return {
        "data": {"name": "tiered_imagenet", "image_size": 84},
        "episode": {"shots": 5},
        "train": {"steps": 15000, "meta_batch": 2},
    }
