"""How much memory there is, and whether work will fit in it."""

import contextlib
from pathlib import Path

import jax
import psutil

from lapid_jax.errors import UserError


def _container_limits() -> list[int]:
    """Those of the control groups that Slurm or a container has put this process in."""
    limits = []
    with contextlib.suppress(OSError):
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / "memory.max").read_text()))
    return limits


def device_bytes(sharing: int | None = None) -> int:
    """What one device may use. On CPU, that is its share of what is free among `sharing` devices, or all."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    return min([psutil.virtual_memory().available, *_container_limits()]) // (
        sharing or jax.local_device_count()
    )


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
