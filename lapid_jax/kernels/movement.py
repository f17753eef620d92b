"""Linear data movement whose transpose is chosen by hand, and which XLA compiles on its own.

On CPU, XLA fuses a gather or a select with its neighbours into one scalar loop that is ten to a
hundred times slower than the parts, and JAX 0.10's XLA drops `optimization_barrier` before it fuses.
A call marked as not inlineable is the fence that holds on every supported version.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from lapid_jax import backend

Kernel = Callable[..., jax.Array]


def isolated(kernel: Kernel, *args: jax.Array) -> jax.Array:
    """`kernel(*args)`, kept out of its neighbours' fusions on CPU."""
    if not backend.current().fences:
        return kernel(*args)
    return set_xla_metadata(jax.jit(kernel)(*args), inlineable="false")


def linear(forward: Kernel, transpose: Kernel, x: jax.Array, *indices: jax.Array) -> jax.Array:
    """`forward(x, *indices)`, linear in `x`, with `transpose(cotangent, *indices)` as its transpose.

    Unlike a `custom_vjp`, this differentiates in both modes to any order.
    """
    return _linear_p.bind(x, *indices, forward=forward, transpose=transpose)


def _evaluate(*args: jax.Array, forward: Kernel, transpose: Kernel) -> jax.Array:
    return isolated(forward, *args)


def _abstract_evaluate(*args: Any, forward: Kernel, transpose: Kernel) -> Any:
    result = jax.eval_shape(forward, *(jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args))
    # Starting from the operand's type keeps its mesh, and the axes it varies over inside `shard_map`.
    sharding = args[0].sharding.update(spec=jax.P(*[None] * result.ndim))
    return args[0].update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding)


def _jvp(primals: Any, tangents: Any, **kernels: Kernel) -> tuple[jax.Array, jax.Array]:
    tangent = ad.instantiate_zeros(tangents[0])
    return _linear_p.bind(*primals, **kernels), _linear_p.bind(tangent, *primals[1:], **kernels)


def _transpose(cotangent: Any, x: Any, *indices: jax.Array, forward: Kernel, transpose: Kernel) -> list[Any]:
    return [linear(transpose, forward, ad.instantiate_zeros(cotangent), *indices), *[None] * len(indices)]


def _batch(args: Any, axes: Any, *, forward: Kernel, transpose: Kernel) -> tuple[jax.Array, int]:
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    batched = [
        jnp.broadcast_to(arg, (size, *arg.shape)) if axis is None else jnp.moveaxis(arg, axis, 0)
        for arg, axis in zip(args, axes, strict=True)
    ]
    return linear(jax.vmap(forward), jax.vmap(transpose), *batched), 0


_linear_p = Primitive("lapid_linear")
_linear_p.def_impl(lambda *args, forward, transpose: forward(*map(jnp.asarray, args)))
_linear_p.def_abstract_eval(_abstract_evaluate)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch


def unfused(forward: Kernel, x: jax.Array) -> jax.Array:
    """`linear`, with the transpose that JAX derives."""
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return linear(forward, lambda cotangent: jax.linear_transpose(forward, like)(cotangent)[0], x)


def take_rows(x: jax.Array, rows: np.ndarray) -> jax.Array:
    """`x[rows]` for a matrix and fixed rows, where -1 gives zeros. Its transpose is a gather too."""
    return linear(*_row_kernels(len(x), rows.astype(np.int32).tobytes()), x)


@functools.lru_cache(maxsize=256)
def _row_kernels(length: int, packed_rows: bytes) -> tuple[Kernel, Kernel]:
    rows = np.frombuffer(packed_rows, np.int32)
    readers = np.argsort(rows, kind="stable")[np.sum(rows < 0) :]
    sources = rows[readers]
    rank = np.arange(len(sources)) - np.searchsorted(sources, sources)
    inverse = np.full((rank.max() + 1, length), -1, np.int32)
    inverse[rank, sources] = readers

    def summing(table: np.ndarray) -> Kernel:
        def gather_rows(x: jax.Array) -> jax.Array:
            parts = []
            for index in table:
                part = x.at[np.maximum(index, 0)].get(mode="promise_in_bounds")
                parts.append(part if index.min() >= 0 else jnp.where(index[:, None] >= 0, part, 0))
            return functools.reduce(jnp.add, parts)

        return gather_rows

    return summing(rows[None]), summing(inverse)


def windows(x: jax.Array, size: int, stride: int, padding: int, counts: tuple[int, int]) -> jax.Array:
    """Zero-padded square windows of `(H, W, N, C)`, as `(size², counts[0]·counts[1]·N, C)`."""
    height, width, _, channels = x.shape
    top, left = (np.arange(size)[:, None] + stride * np.arange(count) - padding for count in counts)
    row, column = top[:, None, :, None], left[None, :, None, :]
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    pixels = np.where(inside, row * width + column, -1)
    return take_rows(x.reshape(height * width, -1), pixels).reshape(size * size, -1, channels)


def crop(x: jax.Array, pixels: np.ndarray) -> jax.Array:
    """The image `(*pixels.shape, N, C)` made of those pixels of `x`, whose last axes are `N, C`."""
    *_, batch, channels = x.shape
    return take_rows(x.reshape(-1, batch * channels), pixels).reshape(*pixels.shape, batch, channels)
