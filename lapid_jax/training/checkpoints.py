"""Orbax checkpoints that are either whole and verified, or skipped.

A checkpoint is a flat dict of arrays named by their path in the tree, with a JSON record and a
SHA-256 of both, so that reading one depends on no class of this package.
"""

import functools
import hashlib
import json
import logging
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from lapid_jax.errors import UserError
from lapid_jax.files import flush
from lapid_jax.records import Record
from lapid_jax.weights import Arrays

if TYPE_CHECKING:
    from orbax.checkpoint import Checkpointer

_KEPT = 2

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """Arrays under `state/`, `best/RANK/` and `fixed/`, and what else is known of the run."""

    arrays: Arrays
    record: Record

    def weights(self, prefix: str) -> Arrays:
        """All the weights by name: the fixed ones, which are stored once, and those under that prefix."""
        return {
            name.removeprefix(start): array
            for start in ("fixed/", prefix)
            for name, array in self.arrays.items()
            if name.startswith(start)
        }


def _digest(arrays: Mapping[str, np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.digest()


def _checkpointer() -> "Checkpointer":
    import orbax.checkpoint as ocp  # Slow to import, and the first training step need not wait for it.

    # Only the leader reads or writes, so hosts need no shared file system.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix="lapid"
    )
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )


def newest_first(folder: Path) -> list[Path]:
    """The checkpoints in a folder, whether or not they are whole."""
    return sorted(
        (path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: -int(path.name)
    )


def save(folder: Path, step: int, checkpoint: Checkpoint) -> None:
    """Adds a checkpoint, and only then removes old ones."""
    arrays = {name: np.asarray(array) for name, array in checkpoint.arrays.items()}
    arrays["record"] = np.frombuffer(json.dumps(checkpoint.record).encode(), np.uint8)
    arrays["digest"] = np.frombuffer(_digest(arrays), np.uint8)
    scratch = folder.absolute() / ".scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        _checkpointer().save(
            scratch / "new", {name.replace("/", "|"): array for name, array in arrays.items()}
        )
        for path in scratch.rglob("*"):
            flush(path)
        (scratch / "new").rename(folder / str(step))
        for old in newest_first(folder)[_KEPT:]:
            old.rename(scratch / old.name)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        reason = str(error).partition("[source")[0].strip()[-200:]
        raise UserError(
            f"cannot write a checkpoint in {folder} ({reason}); the earlier ones are kept"
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@functools.cache
def _ignore_abandoned_reads() -> None:
    """After one read fails, Orbax closes its event loop, and each other read prints a traceback whenever it ends."""
    usual = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = hook


def load_newest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that verifies."""
    for path in newest_first(folder):
        checkpointer = _checkpointer()
        _ignore_abandoned_reads()
        try:
            stored = checkpointer.restore(path.absolute())
            arrays = {name.replace("|", "/"): np.asarray(array) for name, array in stored.items()}
            if arrays.pop("digest").tobytes() != _digest(arrays):
                raise ValueError("its checksum is wrong")
            record = json.loads(arrays.pop("record").tobytes())
            return Checkpoint(arrays, record)
        except Exception as error:  # Damage can surface as any error, in any of Orbax's layers.
            log.warning("skipping the damaged checkpoint %s (%s)", path, " ".join(str(error).split())[:100])
    return None


def set_aside_after(folder: Path, step: int) -> None:
    """Renames the damaged checkpoints past the one that a run resumes from, to free their steps."""
    for path in newest_first(folder):
        if int(path.name) > step:
            path.replace(tempfile.mkdtemp(prefix=f"{path.name}.damaged-", dir=folder))
