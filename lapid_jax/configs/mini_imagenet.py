"""mini-ImageNet, 5-way 5-shot.

lapid train --config mini_imagenet --config.data.path=PATH

It has not been run. Its recipe was chosen on other data.
"""


def get_config() -> dict[str, object]:
    return {
        "preset": "recipe_last_block",
        "data": {"name": "mini_imagenet", "image_size": 84},
        "episode": {"shots": 5},
        "train": {"steps": 15000, "meta_batch": 2},
    }
