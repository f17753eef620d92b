"""Deals numbered tasks to the devices. Task `n` is a function of the key and `n`, wherever it runs."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from lapid_jax import backend, memory
from lapid_jax.outer.base import AXIS, Batch
from lapid_jax.problems import Tasks
from lapid_jax.training import runtime
from lapid_jax.weights import PyTree

_WINDOW_BYTES = 2**26
_WINDOW_STEPS = 256


def tasks_at_once(tasks: Tasks, most: int) -> int:
    """The back end's best slice."""
    return most if tasks.store is None or backend.current().batches_image_tasks else 1


def _fits_on_device(store: np.ndarray) -> bool:
    if limit := memory.reported("bytes_limit"):
        return store.nbytes <= limit / 6
    return store.nbytes * jax.local_device_count() <= 2**29  # Each CPU device would hold a copy.


class Feed:
    """Tasks `step·per_step` to `(step + 1)·per_step`, sampled on the device or streamed a window ahead."""

    def __init__(self, tasks: Tasks, key: jax.Array, per_step: int, task_slice: int, placement: str) -> None:
        self._tasks, self._per_step, self._key = tasks, per_step, jax.device_get(jax.random.key_data(key))
        per_device = -(-per_step // jax.device_count())
        slices = -(-per_device // (task_slice or tasks_at_once(tasks, per_device)))
        self._layout = (slices, -(-per_device // slices))
        self.at_once = self._layout[1]
        """Tasks that a device works on together."""
        self.slots = jax.device_count() * slices * self._layout[1]
        """Tasks a step, padding included."""
        store = tasks.store
        self._streams = store is not None and (
            placement == "stream" or (placement == "auto" and not _fits_on_device(store))
        )
        self.spec = jax.P(None, AXIS) if self._streams else jax.P()
        """How `stage`'s result is divided over the devices."""
        self.window = _WINDOW_STEPS
        """Steps that one `stage` serves."""
        if self._streams:
            like = jax.eval_shape(lambda s: tasks.load(s, tasks.draw(jax.random.key(0))), store)
            task_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(like))
            local_bytes = task_bytes * self.slots // jax.process_count()
            self.window = int(np.clip(_WINDOW_BYTES // local_bytes, 1, _WINDOW_STEPS))
        self._draw_window = jax.jit(jax.vmap(self._draw, (None, 0, None)))
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[PyTree]] = {}
        self._staged: dict[int, PyTree] = {}

    def _draw(self, key: jax.Array, step: jax.Array, slots: jax.Array) -> PyTree:
        # Padding repeats the last real task, so it cannot bring a NaN of its own.
        real = jnp.minimum(slots, self._per_step - 1).astype(jnp.uint32)
        numbers, stream = jnp.uint32(step) * self._per_step + real, jax.random.wrap_key_data(key)
        return jax.vmap(lambda number: self._tasks.draw(jax.random.fold_in(stream, number)))(numbers)

    def _read(self, window: int) -> "Future[PyTree]":
        per_device = self.slots // jax.device_count()
        mine = np.repeat([d.process_index == jax.process_index() for d in jax.devices()], per_device)
        steps = window * self.window + np.arange(self.window)
        drawn = jax.device_get(self._draw_window(self._key, steps, np.flatnonzero(mine)))
        return self._reader.submit(self._tasks.load, self._tasks.store, drawn)

    def steps_left(self, step: int) -> int:
        """How many steps from `step` on share its `stage`."""
        return self.window - step % self.window

    def stage(self, step: int) -> PyTree:
        """The device arrays that `batch` needs for that step."""
        window = step // self.window if self._streams else 0
        if window not in self._staged:
            if self._streams:
                reading = self._ahead.get(window) or self._read(window)
                self._ahead = {window + 1: self._read(window + 1)}
                sharding = NamedSharding(runtime.mesh(), self.spec)
                self._staged = {window: jax.make_array_from_process_local_data(sharding, reading.result())}
            else:
                self._staged = {window: runtime.replicate((self._key, self._tasks.store))}
        return self._staged[window]

    def batch(self, staged: PyTree, step: jax.Array) -> Batch:
        """This device's tasks. Call it inside `shard_map`."""
        per_device = self.slots // jax.device_count()
        slots = jax.lax.axis_index(AXIS) * per_device + jnp.arange(per_device)
        if self._streams:
            tasks = jax.tree.map(lambda x: x[step % self.window], staged)
        else:
            key, store = staged
            tasks = self._tasks.load(store, self._draw(key, step, slots))
        batch = Batch(
            tasks, (slots < self._per_step) / self._per_step, jnp.minimum(slots, self._per_step - 1)
        )
        return jax.tree.map(lambda x: x.reshape(*self._layout, *x.shape[1:]), batch)

    def compile(self, function: Callable[..., PyTree], donate: bool = False) -> jax.stages.Wrapped:
        """Jits `function(state, staged, *shared)` over the mesh. It must return the same on every device."""

        def on_mesh(state: PyTree, staged: PyTree, *shared: PyTree) -> PyTree:
            specs = (jax.P(), self.spec, *[jax.P()] * len(shared))
            sharded = jax.shard_map(
                function, mesh=runtime.mesh(), in_specs=specs, out_specs=jax.P(), check_vma=False
            )
            return sharded(state, staged, *shared)

        return jax.jit(on_mesh, donate_argnums=0 if donate else ())
