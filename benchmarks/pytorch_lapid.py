"""LA-PID in PyTorch, written for speed, sharing no code with lapid_jax.

It takes lapid_jax's weights by name, with kernels in PyTorch's order, and a head that starts at zero.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from pytorch_rules import part, pid_update
from torch.nn import functional as F

STEPS = 5


def conv_norm(params, name, x, stats, mode, pool=False):
    """`mode` is "batch", or "record" or "reuse" for the support set's statistics in `stats`."""
    kernel, scale, bias = (params[f"backbone/{name}/{part}"] for part in ("kernel", "scale", "bias"))
    if mode == "batch":
        y = F.batch_norm(F.conv2d(x, kernel, padding=kernel.shape[-1] // 2), None, None, scale, bias, True)
        return F.max_pool2d(y, 2) if pool else y
    # Pooling before the scale, with its sign in the kernel, as lapid_jax does.
    sign = torch.where(scale < 0, -1.0, 1.0)
    y = F.conv2d(x, kernel * sign[:, None, None, None], padding=kernel.shape[-1] // 2)
    if mode == "record":
        mean = y.mean((0, 2, 3))
        stats[name] = mean, (y * y).mean((0, 2, 3)) - mean * mean
    mean, variance = stats[name]
    factor = scale * sign * torch.rsqrt(variance + 1e-5)
    return torch.addcmul(
        (bias - mean * factor)[:, None, None], F.max_pool2d(y, 2) if pool else y, factor[:, None, None]
    )


def logits(params, x, stats, mode):
    layer = functools.partial(conv_norm, params, stats=stats, mode=mode)
    residual = "backbone/block1/shortcut/kernel" in params
    for number in range(1, 5):
        block = f"block{number}"
        if residual:
            y = F.leaky_relu(layer(f"{block}/conv2", F.leaky_relu(layer(f"{block}/conv1", x))))
            x = layer(f"{block}/conv3", y) + layer(f"{block}/shortcut", x)
            x = F.leaky_relu(F.max_pool2d(x, 2) if number < 4 else x)
        else:
            x = F.leaky_relu(layer(block, x, pool=True))
    features = x.mean((2, 3)) if residual else x.permute(0, 2, 3, 1).flatten(1)
    return features @ params["head/kernel"] + params["head/bias"]


class Learner:
    """One variant's loss, training step and evaluation. A task is `(support, labels, query, labels)`."""

    def __init__(self, weights, ways, variant, first_order, device="cpu"):
        self.variant, self.first_order, self.ways = variant, first_order, ways
        last = "channels_last" in variant or variant == "compile"
        self.layout = torch.channels_last if last else torch.contiguous_format
        self.weights = {}
        for name, array in weights.items():
            tensor = torch.tensor(array, device=device)
            if tensor.ndim == 4:
                tensor = tensor.permute(3, 2, 0, 1).contiguous(memory_format=self.layout)
            if variant != "baseline" or not name.startswith("rule/"):
                self.weights[name] = tensor.requires_grad_()
        self.optimizer = torch.optim.Adam(
            self.weights.values(), 1e-3, fused=device != "meta", capturable=device == "cuda"
        )
        self.map = map
        if device == "cpu" and variant.startswith(("threads", "compile")):  # One task a core.
            self.map = ThreadPoolExecutor(
                torch.get_num_threads(), initializer=lambda: torch.set_num_threads(1)
            ).map
            torch.set_num_threads(1)
        if variant == "compile":
            # Traced first, since torch.compile cannot differentiate twice.
            self.inner_step = torch.compile(self.inner_step, dynamic=False)
            self.predict = torch.compile(self.predict, dynamic=False)

    def inner_step(self, rule, base, later, params, memory, support, labels, meta):
        """The next parameters and memory, and the support statistics before the step."""
        plain = self.variant == "baseline"

        def loss(params):
            stats = {}
            return F.cross_entropy(
                logits(params, support, stats, "batch" if plain else "record"), labels
            ), stats

        exact = meta and not self.first_order
        if self.variant in ("func", "compile"):
            grads, stats = torch.func.grad(loss, has_aux=True)(
                params if exact else {n: p.detach() for n, p in params.items()}
            )
        else:
            with torch.enable_grad():
                leaves = params if exact else {n: p.detach().requires_grad_() for n, p in params.items()}
                value, stats = loss(leaves)
                grads = dict(
                    zip(
                        params,
                        torch.autograd.grad(value, list(leaves.values()), create_graph=exact),
                        strict=True,
                    )
                )
        if plain:
            return (
                {name: weight.sub(grads[name], alpha=0.01) for name, weight in params.items()},
                memory,
                stats,
            )
        return *pid_update(rule, base, later, params, grads, memory), stats

    def predict(self, params, support, query, stats):
        if self.variant == "baseline":
            return logits(params, query, None, "batch")
        if stats is None:
            logits(params, support, stats := {}, "record")
        return logits(params, query, stats, "reuse")

    def query_logits(self, weights, task, meta):
        """After the last step in training, and after every step in evaluation."""
        support, query = (
            x if self.variant == "func" else x.contiguous(memory_format=self.layout) for x in task[::2]
        )
        params = {name: weights[name] for name in sorted(weights) if name.startswith("backbone/")}
        rule = part(weights, "rule/")
        last = params.get("backbone/block4/shortcut/scale")
        features = (
            len(last)
            if last is not None
            else len(params["backbone/block4/scale"]) * (support.shape[-1] // 16) ** 2
        )
        tracked = meta and self.variant != "func"
        zeros = functools.partial(
            torch.zeros, dtype=support.dtype, device=support.device, requires_grad=tracked
        )
        params |= {"head/bias": zeros(self.ways), "head/kernel": zeros(features, self.ways)}
        # Tracked like the later steps' memory, so that one compiled step serves them all.
        compiled = tracked and self.variant == "compile"
        memory = {
            n: tuple(torch.zeros_like(p, requires_grad=compiled) for _ in range(3)) for n, p in params.items()
        }
        if compiled:
            params, memory = torch.utils._pytree.tree_map(torch.clone, (params, memory))
        outputs = []
        for step in range(STEPS):
            base = rule["log_base"][step].exp() if rule else None
            later = torch.full((), min(step, 1), dtype=support.dtype, device=support.device)
            updated, memory, stats = self.inner_step(
                rule, base, later, params, memory, support, task[1], meta
            )
            if not meta:
                outputs.append(self.predict(params, support, query, stats))
            params = updated
        return [*outputs, self.predict(params, support, query, None)]

    def loss(self, weights, task):
        return F.cross_entropy(self.query_logits(weights, task, meta=True)[-1], task[3])

    def loss_and_gradients(self, tasks):
        """The means over tasks."""
        leaves = list(self.weights.values())

        def differentiate(loss):
            return loss.detach(), *torch.autograd.grad(loss, leaves)

        if self.variant == "func":
            stacked = tuple(map(torch.stack, zip(*tasks, strict=True)))
            return differentiate(
                torch.vmap(self.loss, (None, 0), randomness="different")(self.weights, stacked).mean()
            )
        each = self.map(lambda task: differentiate(self.loss(self.weights, task)), tasks)
        return [sum(values) / len(tasks) for values in zip(*each, strict=True)]

    def train_step(self, tasks):
        loss, *grads = self.loss_and_gradients(tasks)
        for weight, grad in zip(self.weights.values(), grads, strict=True):
            weight.grad = torch.empty_like(weight).copy_(grad)
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 10.0)
        self.optimizer.step()
        return loss

    def evaluate(self, tasks):
        """Each task's accuracy after each step."""

        @torch.no_grad()
        def accuracy(task):
            return (
                (torch.stack(self.query_logits(self.weights, task, meta=False)).argmax(-1) == task[3])
                .float()
                .mean(-1)
            )

        if self.variant == "func":
            return torch.vmap(accuracy, randomness="different")(
                tuple(map(torch.stack, zip(*tasks, strict=True)))
            )
        return torch.stack(list(self.map(accuracy, tasks)))
