"""How much memory there is, and whether work will fit in it."""

import contextlib
import sys
from pathlib import Path

import jax
import psutil

from lapid_jax.errors import UserError


def _container_limits() -> list[int]:
    """Those of the control groups, of either version, that Slurm or a container has put this process in."""
    files, limits = list[Path](), []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            group = Path("/sys/fs/cgroup", controller, path.lstrip("/"))
            name = "memory.limit_in_bytes" if controller else "memory.max"
            files += [folder / name for folder in (group, *group.parents)]
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return limits


def reported(statistic: str) -> int | None:
    """What the first device says of its memory. A CPU says nothing, and some allocators leave figures out."""
    return (jax.local_devices()[0].memory_stats() or {}).get(statistic) or None


def device_bytes(sharing: int | None = None) -> int:
    """What one device may use. On CPU, that is its share of what is free among `sharing` devices, or all."""
    if jax.default_backend() != "cpu":
        # The host's memory says nothing of an accelerator's, so without a figure the allocator has the last word.
        return reported("bytes_limit") or sys.maxsize
    free = min([psutil.virtual_memory().available, *_container_limits()])
    return free // (sharing or jax.local_device_count())


def planned_bytes(program: jax.stages.Compiled) -> int:
    """What the compiler plans for one device."""
    if not (plan := program.memory_analysis()):
        return 0
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


class TooLarge(UserError):
    """Work that does not fit in memory."""


def too_large(work: str, needed: int, remedy: str, sharing: int | None = None) -> TooLarge:
    """The refusal of work that needs that many bytes."""
    has = device_bytes(sharing)
    return TooLarge(
        f"{work} needs {needed / 1e9:,.1f} GB of memory, and a device has {has / 1e9:,.1f} GB; {remedy}"
    )
