"""Your own class folders, 5-way 1-shot. It takes 15 classes, with 6 images each.

lapid train --config folder --config.data.path=PATH
"""


def get_config() -> dict[str, object]:
    return {"data": {"name": "folder", "image_size": 48}, "episode": {"queries": 5}}
