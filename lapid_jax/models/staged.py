"""A backbone as a chain of stages, whose features may come from any depth."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from lapid_jax.kernels.convolution import patches
from lapid_jax.models.base import Backbone
from lapid_jax.models.readouts import Readout, parse_readouts
from lapid_jax.settings import Change, Setting
from lapid_jax.weights import PyTree


class Staged(Backbone):
    """The stages that do not adapt can run once a task, outside the inner loop.

    The features are the `summary` of the last stage, or else the `readouts` side by side.
    """

    readouts: Annotated[
        Sequence[str],
        Setting("Features from any blocks: 3x2 is block 3, averaged on a 2×2 grid", Change.UNLEARNED),
    ] = ()
    has_token: ClassVar[bool] = False

    @nn.nowrap
    def prepare(self, images: jax.Array) -> PyTree:
        return patches(images)

    @nn.nowrap
    def stage(self, name: str, x: PyTree) -> jax.Array:
        """Runs one of `stages`."""
        raise NotImplementedError

    @nn.nowrap
    def summary(self, x: jax.Array) -> jax.Array:
        """From the last stage's activations to features."""
        return x.mean((0, 1))

    @nn.nowrap
    def blocks(self) -> list[str]:
        """The stages that readouts count, from 1."""
        return self.stages()

    @nn.nowrap
    def block_shape(self, block: int, image_size: int) -> tuple[int, int]:
        """The side and the channels of that block's map."""
        raise NotImplementedError

    @nn.nowrap
    def read(self, readout: Readout, x: jax.Array) -> jax.Array:
        """One readout of its block's activations."""
        return readout.of(x)

    @nn.nowrap
    def parsed_readouts(self) -> list[Readout]:
        """In the order of the features."""
        return parse_readouts(self.readouts, len(self.blocks()), self.has_token)

    @nn.nowrap
    def groups(self, image_size: int) -> dict[str, int]:
        return {r.name: r.width(*self.block_shape(r.block, image_size)) for r in self.parsed_readouts()}

    @nn.compact
    def __call__(self, x: PyTree, start: int = 0, stop: int | None = None) -> PyTree:
        chosen, readouts = self.stages()[start:stop], self.parsed_readouts()
        rows: dict[str, jax.Array] = {}
        if readouts and start:
            x, rows = x
        for name in chosen:
            x = self.stage(name, x)
            rows = rows | {r.name: self.read(r, x) for r in readouts if self.blocks()[r.block - 1] == name}
        if self.stages()[-1] not in chosen:
            return (x, rows) if readouts else x
        return jnp.hstack([rows[readout.name] for readout in readouts]) if readouts else self.summary(x)
