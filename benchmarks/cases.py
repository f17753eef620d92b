"""The work that is timed, as a config of ours and as a PyTorch learner."""

import itertools
from typing import NamedTuple

# `baseline` is plain MAML with batch normalisation, which is less work. The rest compute what lapid_jax does.
_ANYWHERE = ["baseline", "eager", "channels_last", "func", "compile"]
GRAPH = "_graph"
ON_CPU = [*_ANYWHERE, "threads", "threads_channels_last"]
ON_GPU = [*_ANYWHERE, *(name + GRAPH for name in _ANYWHERE[1:])]
VARIANTS = list(dict.fromkeys(ON_CPU + ON_GPU))
_MODGRAD_PRESETS = {"conv4": "modgrad", "resnet34": "modgrad_resnet34", "wrn28_10": "modgrad_wrn"}


class Images(NamedTuple):
    model: str
    size: int
    ways: int
    shots: int
    order: int = 2
    rule: str = "lapid"
    noise: float = 0.0

    config = "glyphs"  # Speed does not depend on what the images show.
    variants = VARIANTS

    @property
    def tasks(self):
        return 4 if self.shots == 1 and self.rule == "lapid" else 2

    @property
    def scores_episodes(self):
        return self.order == 2

    def __str__(self):
        method = f"order{self.order}" if self.rule == "lapid" else self.rule + "-noise" * bool(self.noise)
        return f"{self.model}-{self.size}px-{self.ways}way-{self.shots}shot-{method}"

    def changes(self):
        from lapid_jax.presets import PRESETS

        method = {"model.head": "zero", "rule.first_order": self.order == 1, "rule.learning_rate": 0.01}
        if self.rule == "modgrad":
            method = PRESETS[_MODGRAD_PRESETS[self.model]] | {"model.norm": "batch"}
        return method | {
            "data.image_size": self.size,
            "data.channels": 3,
            "data.augment": False,
            "episode.ways": self.ways,
            "episode.shots": self.shots,
            "episode.queries": 15,
            "model.name": self.model,
            "rule.noise": self.noise,
            "train.meta_batch": self.tasks,
        }

    def learner(self, weights, config, variant, device="cpu"):
        import pytorch_lapid
        import pytorch_modgrad

        if self.rule == "modgrad":
            return pytorch_modgrad.Learner(weights, self, variant, device)
        return pytorch_lapid.Learner(weights, self.ways, variant, self.order == 1, device)

    def torch_tasks(self, device):
        import torch

        def half(count):
            images = torch.randn(self.ways * count, 3, self.size, self.size, device=device)
            return images, torch.arange(self.ways, device=device).repeat_interleave(count)

        return [(*half(self.shots), *half(15)) for _ in range(self.tasks)]


class Perceptron(NamedTuple):
    """A named config as it stands. Both frameworks draw their own tasks."""

    config: str
    rule: str

    scores_episodes = False

    @property
    def variants(self):
        return ["baseline", "func", "compile"] + ["threads"] * (self.config == "navigation")

    def __str__(self):
        return f"{self.config}-{self.rule}"

    def changes(self):
        return {"rule.name": self.rule}

    def learner(self, weights, config, variant, device="cpu"):
        from pytorch_perceptron import Navigation, Sinusoid

        return (Sinusoid if self.config == "sinusoid" else Navigation)(weights, config, variant, device)

    def torch_tasks(self, device):
        return []


CASES = [Images("conv4", *shape) for shape in itertools.product((32, 84), (5, 20), (5, 1), (2, 1))]
CASES += [Images("resnet12", size, 5, 5) for size in (32, 84)]
CASES += [
    Images(model, size, 5, 5, rule="modgrad")
    for model, sizes in {"conv4": (32, 84), "resnet34": (84, 224), "wrn28_10": (16, 80)}.items()
    for size in sizes
]
CASES += [Images("conv4", 32, 5, 5, rule="modgrad", noise=0.01)]
CASES += itertools.starmap(
    Perceptron, itertools.product(("sinusoid", "navigation"), ("sgd", "lapid", "modgrad"))
)
