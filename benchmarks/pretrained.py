"""Compares pretrained weights, with and without adaptation, on validation classes that are not from ImageNet.

python benchmarks/pretrained.py cifar_fs=PATH omniglot=PATH
"""

import argparse
import itertools

import jax
import numpy as np
from lapid_jax.predict.frozen import Recipe, fit_head

from lapid_jax.data import episodes
from lapid_jax.data.images import ImageShape, read_images
from lapid_jax.data.sources import Benchmark, Division
from lapid_jax.predict.fitting import pretrained_features

WEIGHTS = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-small"]
NATIVE_SIZES = {"cifar_fs": 32, "omniglot": 105}
CLASSES, IMAGES, QUERIES, EPISODES = 20, 20, 10, 300


def embedded(name, path, weights):
    """A split whose images are features: the first images of validation classes spread over the list."""
    split = Benchmark(name, path).open(ImageShape(NATIVE_SIZES[name], 3), Division())["val"]
    starts = split.starts[:: max(len(split.names) // CLASSES, 1)][:CLASSES]
    shape, encode = pretrained_features(weights)
    features = np.concatenate(
        [encode(read_images(list(split.images[s : s + IMAGES]), shape)[0]) for s in starts]
    )
    counts = np.full(len(starts), IMAGES)
    return split._replace(images=features, names=list(starts), starts=counts.cumsum() - counts, counts=counts)


def accuracies(split, shots, recipe):
    ways = len(split.names)

    def score(key):
        task = episodes.load(
            jax.numpy.asarray(split.images), episodes.draw_episode(key, split, ways, shots, QUERIES)
        )
        head = fit_head(task.support, task.support_labels, ways, recipe)
        return (head.logits(task.query).argmax(1) == task.query_labels).mean()

    return 100 * np.asarray(jax.lax.map(score, jax.random.split(jax.random.key(0), EPISODES)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", metavar="NAME=PATH")
    parser.add_argument("--rates", nargs="+", type=float, default=[Recipe().learning_rate])
    parser.add_argument("--scales", nargs="+", type=float, default=[Recipe().scale])
    args = parser.parse_args()
    for weights, item in itertools.product(WEIGHTS, args.data):
        name, path = item.split("=", 1)
        split = embedded(name, path, weights)
        plain = accuracies(split, 5, Recipe(steps=0))
        for rate, scale in itertools.product(args.rates, args.scales):
            gain = accuracies(split, 5, Recipe(learning_rate=rate, scale=scale)) - plain
            print(
                f"{weights} {name} {len(split.names)}-way 5-shot: class means {plain.mean():.1f}; PID at rate {rate}, "
                f"scale {scale}: {plain.mean() + gain.mean():.1f} "
                f"({gain.mean():+.2f} ± {1.96 * gain.std() / EPISODES**0.5:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
