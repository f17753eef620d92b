"""What a backbone is."""

from typing import Annotated, ClassVar

import flax.linen as nn
import jax

from lapid_jax.settings import Change, Setting
from lapid_jax.weights import PyTree

Filters = Annotated[int, Setting("The width of the first block", low=1, own=True)]


class Backbone(nn.Module):
    """A module from `prepare(images)` to `(N, features)`. A task prepares once for all of its inner steps."""

    convolution: Annotated[
        str, Setting("How convolutions are computed", Change.FREELY, choices=("auto", "matmul", "lax"))
    ] = "auto"
    filters: Filters = 64
    smallest_image: ClassVar[int] = 1
    bytes_per_pixel: ClassVar[int] = 16
    """Roughly the memory that one gradient takes, for refusing quickly a support set that cannot fit."""
    remat_above: ClassVar[int] = 2**17
    """Support pixels × inner steps, past which activations are recomputed instead of kept."""

    @nn.nowrap
    def prepare(self, images: jax.Array) -> PyTree:
        """From `(N, H, W, C)` floats to this module's input."""
        return images

    @nn.nowrap
    def groups(self, image_size: int) -> dict[str, int]:
        """The names and widths of the features' parts, in order, if they have parts that a head may weigh."""
        return {}

    @nn.nowrap
    def stages(self) -> list[str]:
        """How the parameter names of each stage begin. With several, `__call__` takes a range of them."""
        return [""]
