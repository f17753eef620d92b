"""ModGrad on images in PyTorch, with the supplement's settings: one step, `batch` normalisation, a learned head."""

import functools

import pytorch_lapid
import torch
from pytorch_rules import modgrad_update, part
from torch.nn import functional as F

RATE = 0.1


def conv(params, name, x, stride=1):
    kernel = params[f"backbone/{name}/kernel"]
    return F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)


def norm(params, name, x):
    return F.batch_norm(
        x, None, None, params[f"backbone/{name}/scale"], params[f"backbone/{name}/bias"], True
    )


def conv_norm(params, name, x, stride=1):
    return norm(params, name, conv(params, name, x, stride))


def _stride(name):
    return 2 if name.endswith("_0") and name != "block1_0" else 1


def conv4_stage(params, name, x):
    x = F.leaky_relu(F.max_pool2d(conv_norm(params, name, x), 2))
    return x.permute(0, 2, 3, 1).flatten(1) if name == "block4" else x


def resnet_stage(params, name, x):
    if name == "stem":
        return F.relu(F.max_pool2d(conv_norm(params, name, x, 2), 3, 2, 1))
    y = conv_norm(params, f"{name}/conv2", F.relu(conv_norm(params, f"{name}/conv1", x, _stride(name))))
    x = F.relu(y + (conv_norm(params, f"{name}/shortcut", x, 2) if _stride(name) == 2 else x))
    return x.mean((2, 3)) if name == "block4_2" else x


def wide_stage(params, name, x):
    if name == "stem":
        return conv(params, name, x)
    if name == "norm":
        return F.relu(norm(params, name, x)).mean((2, 3))
    activated = F.relu(norm(params, f"{name}/norm", x))
    y = conv(params, f"{name}/conv2", F.relu(conv_norm(params, f"{name}/conv1", activated, _stride(name))))
    return y + (conv(params, f"{name}/shortcut", activated, _stride(name)) if name.endswith("_0") else x)


def _blocks(depths):
    return [f"block{group + 1}_{index}" for group, depth in enumerate(depths) for index in range(depth)]


# The stage function, the stages that run once a task, and the rest.
BACKBONES = {
    "conv4": (conv4_stage, ["block1", "block2"], ["block3", "block4"]),
    "resnet34": (resnet_stage, ["stem", *_blocks((3, 4, 6, 2))], ["block4_2"]),
    "wrn28_10": (wide_stage, ["stem", *_blocks((4, 4, 3))], ["block3_3", "norm"]),
}


class Learner(pytorch_lapid.Learner):
    """The `baseline` variant takes a plain gradient step in ModGrad's place."""

    def __init__(self, weights, case, variant, device="cpu"):
        self.stage, self.fixed, self.moving = BACKBONES[case.model]
        self.noise = case.noise
        super().__init__(weights, case.ways, variant, False, device)

    def through(self, params, stages, x):
        return functools.reduce(lambda x, name: self.stage(params, name, x), stages, x)

    def predict(self, params, x):
        return self.through(params, self.moving, x) @ params["head/kernel"] + params["head/bias"]

    def inner_step(self, weights, support, labels, query):
        """The adapted weights, and the queries as far as the fixed stages take them."""
        support, query = (self.through(weights, self.fixed, x) for x in (support, query))
        blocks = tuple(f"backbone/{name}/" for name in self.moving if name != "norm")
        params = {name: value for name, value in weights.items() if name.startswith((*blocks, "head/"))}

        def loss(params):
            return F.cross_entropy(self.predict(weights | params, support), labels)

        grads = torch.func.grad(loss)(params)
        if self.noise:
            grads = {name: grad + self.noise * torch.randn_like(grad) for name, grad in grads.items()}
        if self.variant == "baseline":
            return {name: p - RATE * grads[name] for name, p in params.items()}, query
        return modgrad_update(part(weights, "rule/"), RATE, params, grads, loss, grads), query

    def query_logits(self, weights, task, meta):
        support, query = (
            x if self.variant == "func" else x.contiguous(memory_format=self.layout) for x in task[::2]
        )
        adapted, query = self.inner_step(weights, support, task[1], query)
        return [self.predict(w, query) for w in [weights] * (not meta) + [weights | adapted]]
