"""Every choice that depends on the kind of device, as one value."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import jax


class Backend(NamedTuple):
    """How to compute. Every back end gives the same results, to rounding, on any device."""

    convolution: str
    """What `"auto"` means."""
    fences: bool
    """Whether data movement is kept out of XLA's fusions."""
    batches_image_tasks: bool
    """Whether they run together under `vmap`. A CPU is fastest on one at a time, which stays in its cache."""
    remat_factor: int
    """Scales the size of task from which steps are recomputed. That adds launches, which bind an accelerator."""
    bfloat16: str
    """JAX's name for that precision. XLA's CPU back end ignores `"bfloat16"`, and may follow an algorithm."""


BACKENDS = {
    "cpu": Backend("matmul", True, False, 1, "BF16_BF16_F32"),
    "accelerator": Backend("lax", False, True, 4, "bfloat16"),
}
# A context of JAX's own, so that nothing traced for one back end is reused for another.
_chosen = jax.make_user_context("auto")


def current() -> Backend:
    """The one in use, which unless `using` says otherwise suits the default device."""
    detected = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    return BACKENDS[detected if _chosen.value == "auto" else _chosen.value]


def using(name: str) -> AbstractContextManager[None]:
    """A context with the back end of that name, or `"auto"`."""
    return _chosen(name)
