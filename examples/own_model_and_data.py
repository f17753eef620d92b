"""An ordinary Flax network, on images that a function makes.

lapid train --config examples/own_model_and_data.py
"""

import flax.linen as nn
import numpy as np

from lapid_jax.extend import BACKBONES, SOURCES, Backbone


class Perceptron(Backbone):
    width: int = 64

    @nn.compact
    def __call__(self, images):
        hidden = nn.relu(nn.Dense(self.width)(images.reshape(len(images), -1)))
        return nn.LayerNorm()(nn.Dense(self.width)(hidden))


def noisy_patterns(image_size):
    """`{class: images}`. The images may be arrays, files or Pillow images."""
    random = np.random.default_rng(0)
    patterns = random.uniform(size=(100, 1, image_size, image_size))
    images = (patterns + random.normal(0, 0.3, (100, 20, image_size, image_size))).clip(0, 1)
    return {f"pattern {number}": members for number, members in enumerate(images)}


BACKBONES["small_perceptron"] = Perceptron
SOURCES["noisy_patterns"] = noisy_patterns


def get_config():
    return {
        "data": {"name": "noisy_patterns", "image_size": 8, "channels": 1, "mean": 0.5, "std": 0.3},
        "model.name": "small_perceptron",
        "extra.width": 128,
        "train.steps": 300,
    }
