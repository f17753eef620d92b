"""Devices, processes, precision and the compilation cache: everything that depends on the machine."""

import contextlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from lapid_jax import __version__, backend, memory
from lapid_jax.errors import UserError
from lapid_jax.files import cache_folder
from lapid_jax.outer.base import AXIS
from lapid_jax.run_settings import Machine
from lapid_jax.weights import PyTree

T = TypeVar("T")
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_CALL_SECONDS = 3.0
# Slow steps have large temporaries, so they are worth a longer wait. Pre-emption usually allows 30 s.
_SLOW_CALL_STEPS, _SLOW_CALL_SECONDS = 8, 20.0

log = logging.getLogger(__name__)


def _cache_compiled() -> None:
    compiled = cache_folder() / "compiled"
    nearest = next(folder for folder in (compiled, *compiled.parents) if folder.exists())
    if not jax.config.jax_compilation_cache_dir and os.access(nearest, os.W_OK):  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(compiled))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _join() -> None:
    # That service takes SIGTERM for itself, so a job that was still compiling would run on until it was killed.
    jax.config.update("jax_enable_preemption_service", False)
    # JAX finds whatever is not given on Slurm, Open MPI and Cloud TPU.
    count, index = (os.environ.get(name) for name in ("LAPID_PROCESSES", "LAPID_PROCESS"))
    jax.distributed.initialize(
        os.environ.get("LAPID_COORDINATOR"), int(count) if count else None, int(index) if index else None
    )


def _check_platform() -> None:
    """Names the extra that an accelerator lacks, and refuses the CPU where something else was asked for."""
    asked = (jax.config.jax_platforms or "").partition(",")[0]  # type: ignore[attr-defined]
    if asked == "tpu" and not importlib.util.find_spec("libtpu"):
        raise UserError('JAX_PLATFORMS asks for a TPU, which needs an extra: pip install "lapid_jax[tpu]"')
    if _NVIDIA_DRIVER.exists() and not importlib.util.find_spec("jax_plugins"):
        lack = 'this machine has a GPU, and JAX has no plugin for it: pip install "lapid_jax[cuda]"'
        if asked == "cuda":
            raise UserError(lack)
        if not asked:
            log.warning("%s. Running on CPU", lack)
            jax.config.update("jax_platforms", "cpu")  # JAX would say so again.
    # JAX passes over "cuda" in silence where it sees no NVIDIA device.
    if asked == "cuda" and jax.devices()[0].platform == "cpu":
        raise UserError("JAX_PLATFORMS asks for a GPU, and none was found")


def start(tasks: int = 1) -> None:
    """Turns on the compilation cache and, if JAX has not started yet, gives each of `tasks` a CPU core.

    With `LAPID_DISTRIBUTED=1` it joins the other processes of the job, and has no cache. Only the first process
    would write to it, and when that one skips a compilation, the others wait for its share of the autotuning.
    """
    chosen = jax.config.jax_num_cpu_devices > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")  # type: ignore[attr-defined]
    if not chosen:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(cores, tasks))
    if os.environ.get("LAPID_DISTRIBUTED") == "1" and not jax.distributed.is_initialized():
        _join()
    if not jax.distributed.is_initialized():
        _cache_compiled()
    _check_platform()


def mesh() -> Mesh:
    """All devices of all processes, in a line."""
    return Mesh(np.array(jax.devices()), (AXIS,))


def replicate(tree: PyTree) -> PyTree:
    """Host arrays that every process has, placed on every device."""
    everywhere = NamedSharding(mesh(), jax.P())
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(np.shape(x), everywhere, lambda _: np.asarray(x)), tree
    )


def is_leader() -> bool:
    """Whether this is the one process that prints and touches the run folder."""
    return jax.process_index() == 0


def from_leader(tree: PyTree) -> PyTree:
    """The leader's value of a tree of arrays, which has the same shapes in every process."""
    return tree if jax.process_count() == 1 else jax.device_get(multihost_utils.broadcast_one_to_all(tree))


def json_from_leader(produce: Callable[[], T]) -> T:
    """What `produce` gives on the leader, of any size."""
    encoded = np.frombuffer(json.dumps(produce() if is_leader() else None).encode(), np.uint8)
    size = int(from_leader(np.int32(len(encoded))))
    return json.loads(from_leader(np.resize(encoded, size)).astype(np.uint8).tobytes())


def largest(value: int) -> int:
    """The largest of all processes' values."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Makes every process fail if one does, where the others would wait for it."""
    try:
        yield
    except (UserError, OSError):
        largest(1)
        raise
    if largest(0):
        raise UserError("another process of this job failed; see its message")


def peak_memory_mb() -> int:
    """The most that one accelerator has held, or if it does not say, this whole process."""
    if peak := memory.reported("peak_bytes_in_use"):
        return peak // 10**6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 10**6


@contextlib.contextmanager
def computing(machine: Machine) -> Iterator[None]:
    """A context with that back end, in which matrix products run at that precision."""
    platform = jax.default_backend()
    if machine.precision not in ("auto", backend.precision_on(platform, machine.precision)):
        log.warning("a %s has no precision=%s, so this runs in float32", platform.upper(), machine.precision)
    with backend.using(machine.backend), backend.at_precision(platform, machine.precision):
        yield


def versions() -> dict[str, str]:
    """Of the packages that a result depends on most."""
    others = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax")}
    return {"lapid_jax": __version__, **others}


class Pace:
    """Chooses how many steps go in one compiled call.

    Each call pays for launching, and on CPU for faulting in its temporaries, so calls should be long;
    but the progress bar and Ctrl-C wait for them. The results do not depend on the choice.
    """

    def __init__(self) -> None:
        self._steps = 1

    @contextlib.contextmanager
    def call(self, at_most: int) -> Iterator[int]:
        """Gives a number of steps, and times them."""
        steps, started = min(self._steps, at_most), time.monotonic()
        yield steps
        rate = steps / (time.monotonic() - started)
        slow_call = min(_SLOW_CALL_STEPS, rate * _SLOW_CALL_SECONDS)
        self._steps = largest(int(max(1, rate * _CALL_SECONDS, slow_call)))
