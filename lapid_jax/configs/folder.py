"""Your own class folders, 5-way 1-shot. It takes 15 classes, with 6 images each.

lapid train --config folder --config.data.path=PATH
"""


def get_config() -> dict[str, object]:
    return {
        "preset": "recipe_last_block",
        # A mirror may change what your images mean.
        "data": {"name": "folder", "image_size": 48, "augment": False},
        "episode": {"queries": 5},
        "eval": {"views": 1},
    }
