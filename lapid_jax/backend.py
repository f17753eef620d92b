"""Every choice that depends on the kind of device: how to compute, and at what precision."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax


class Backend(NamedTuple):
    """How to compute. Every back end gives the same results, to rounding, on any device."""

    convolution: str
    """What `"auto"` means, until a run has measured."""
    fences: bool
    """Whether data movement is kept out of XLA's fusions."""
    batches_image_tasks: bool
    """Whether they run together under `vmap`. A CPU is fastest on one at a time, which stays in its cache."""
    remat_factor: int
    """Scales the size of task from which steps are recomputed. That adds launches, which bind an accelerator."""
    merges_axes: bool
    """Whether images and channels are one axis between convolutions. That vectorises, but fixes the layout."""
    measures: bool
    """Whether a long run times the other ways to take a step."""


BACKENDS = {
    "cpu": Backend("matmul", True, False, 1, True, False),
    "accelerator": Backend("lax", False, True, 4, False, True),
}
# What each platform can compute, its usual precision first, with JAX's name for each. On a GPU, JAX's
# "bfloat16" gives TF32.
PRECISIONS = {
    "cpu": {"float32": "float32"},
    "gpu": {"tensorfloat32": "tensorfloat32", "float32": "float32", "bfloat16": "BF16_BF16_F32"},
    "tpu": {"bfloat16": "bfloat16", "float32": "float32"},
}
# Contexts of JAX's own, so that nothing traced for one choice is reused for another.
_chosen, _casts = jax.make_user_context(None), jax.make_user_context(False)


def current() -> Backend:
    """The one in use, which unless `using` says otherwise suits the default device."""
    return _chosen.value or BACKENDS["cpu" if jax.default_backend() == "cpu" else "accelerator"]


def using(chosen: str | Backend) -> contextlib.AbstractContextManager[None]:
    """A context with that back end, or the one of that name. `"auto"` changes nothing."""
    if chosen == "auto":
        return contextlib.nullcontext()
    if isinstance(chosen, str):
        # Without fences, XLA's CPU fusion in JAX 0.10.2 gives wrong gradients for recomputed steps.
        chosen = BACKENDS[chosen]._replace(fences=BACKENDS[chosen].fences or jax.default_backend() == "cpu")
    return _chosen(chosen)


def precision_on(platform: str, asked: str) -> str:
    """What that platform computes in when asked. A format that it lacks gives way to float32."""
    offered = list(PRECISIONS.get(platform, PRECISIONS["cpu"]))
    if asked == "auto":
        return offered[0]
    return asked if asked in offered else "float32"


@contextlib.contextmanager
def at_precision(platform: str, asked: str) -> Iterator[None]:
    """A context in which that platform's products and convolutions run at `precision_on`."""
    name = precision_on(platform, asked)
    with (
        jax.default_matmul_precision(PRECISIONS.get(platform, PRECISIONS["cpu"])[name]),
        _casts(platform == "gpu" and name == "bfloat16"),
    ):
        yield


def casts_convolutions() -> bool:
    """Whether their operands must be cast to bfloat16, since cuDNN takes no request for it."""
    return _casts.value
