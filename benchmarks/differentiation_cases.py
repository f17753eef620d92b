"""Meta-gradients to time: the gradient of a query loss after some steps, with respect to all of `arrays()`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RATE, DECAY = 0.01, 0.9


class Ops(NamedTuple):
    """What a model needs of a framework, so that both run the same code."""

    tanh: Callable
    softmax: Callable
    rsqrt: Callable
    chain: Callable
    """`chain(block, x, stacks)` applies the block with each row of the stacks in turn."""


def in_a_loop(block, x, stacks):
    for weights in zip(*stacks, strict=True):
        x = block(x, *weights)
    return x


def perceptron(ops, params, x):
    for index in range(len(params) // 2):
        x = (ops.tanh(x) if index else x) @ params[f"kernel{index}"] + params[f"bias{index}"]
    return x


def transformer(ops, params, x, heads=4):
    def normed(x):
        return x * ops.rsqrt((x * x).mean(-1)[..., None] + 1e-6)

    def block(x, attention, output, widen, narrow):
        batch, tokens, width = x.shape
        parts = (normed(x) @ attention).reshape(batch, tokens, 3, heads, -1)
        query, key, value = (parts[:, :, index].swapaxes(1, 2) for index in range(3))
        mixed = ops.softmax(query @ key.swapaxes(2, 3) / (width / heads) ** 0.5) @ value
        x = x + mixed.swapaxes(1, 2).reshape(x.shape) @ output
        return x + ops.tanh(normed(x) @ widen) @ narrow

    return ops.chain(block, x, [params[name] for name in ("attention", "output", "widen", "narrow")])


class Case(NamedTuple):
    model: Callable
    shapes: dict
    data: tuple
    """The shape of the inputs, and of the targets."""
    steps: int
    pull: float = 0.0
    """Towards the start, which gives the loss the minimum that the implicit adjoint needs."""

    def arrays(self):
        random = np.random.default_rng(0)
        return {
            name: np.float32(random.normal(size=shape) / (2 * shape[-2:][0] ** 0.5))
            for name, shape in self.shapes.items()
        }

    def examples(self):
        """Support inputs and targets, then query ones."""
        return np.random.default_rng(1).normal(size=(4, *self.data)).astype(np.float32)

    def losses(self, ops, start, examples):
        """The inner loss and the outer one."""

        def error(params, x, y):
            return ((self.model(ops, params, x) - y) ** 2).mean()

        def inner(params, start=start):
            distance = sum(((params[name] - start[name]) ** 2).sum() for name in start) if self.pull else 0
            return error(params, *examples[:2]) + self.pull / 2 * distance

        return inner, lambda params: error(params, *examples[2:])

    def jax_losses(self, start, blocks="scanned"):
        import jax

        def scanned(block, x, stacks):
            return jax.lax.scan(lambda x, weights: (jax.checkpoint(block)(x, *weights), None), x, stacks)[0]

        def looped(block, x, stacks):
            return in_a_loop(jax.checkpoint(block), x, stacks)

        ops = Ops(
            jax.numpy.tanh,
            jax.nn.softmax,
            jax.lax.rsqrt,
            {"scanned": scanned, "looped": looped, "plain": in_a_loop}[blocks],
        )
        return self.losses(ops, start, self.examples())

    def in_jax(self, adjoint, blocks="scanned"):
        import optax

        import lapid_jax

        def meta_loss(start):
            inner, outer = self.jax_losses(start, blocks)
            return outer(lapid_jax.adapt(inner, start, optax.sgd(RATE, DECAY), self.steps, adjoint=adjoint))

        return meta_loss


def _perceptron_shapes(width, layers):
    return {
        f"{name}{n}": shape
        for n in range(layers)
        for name, shape in [("kernel", (width, width)), ("bias", (width,))]
    }


def _transformer_shapes(width, blocks):
    block = {
        "attention": (width, 3 * width),
        "output": (width, width),
        "widen": (width, 4 * width),
        "narrow": (4 * width, width),
    }
    return {name: (blocks, *shape) for name, shape in block.items()}


CASES = {
    "perceptron": Case(perceptron, _perceptron_shapes(256, 4), (128, 256), 10),
    "transformer": Case(transformer, _transformer_shapes(64, 8), (2, 256, 64), 4),
    "1000 steps": Case(perceptron, _perceptron_shapes(64, 3), (64, 64), 1000),
    "implicit": Case(perceptron, _perceptron_shapes(64, 3), (64, 64), 200, pull=1.0),
}
