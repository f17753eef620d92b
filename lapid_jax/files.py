"""Where the cache is, and how a file is written without ever being seen half done."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
import safetensors

from lapid_jax.errors import UserError


def local(path: str | Path) -> Path:
    """A path of this machine. A URL is refused, which `Path` would turn into a folder called `gs:`."""
    if re.match(r"[a-zA-Z][\w+.-]+:/", str(path)):
        raise UserError(
            f"{str(path).partition(':')[0]}:// is not supported here: give a path on this machine. "
            "A run that you train, score or load may also be in gs://"
        )
    return Path(path)


def cache_folder() -> Path:
    """`$LAPID_CACHE`, or the platform's cache folder. Everything in it can be made again."""
    return local(os.environ.get("LAPID_CACHE") or platformdirs.user_cache_dir("lapid_jax")).absolute()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that becomes `path` in one step, so that a crash or a full disk leaves the old file or the new."""
    local(path).parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Waits until a file or folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces `path` with that content."""
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def header_of(path: Path, key: str) -> dict[str, Any] | None:
    """The JSON under that key of a safetensors file's metadata, or None if it is no such file."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return json.loads((file.metadata() or {})[key])
    except (safetensors.SafetensorError, OSError, KeyError, ValueError):
        return None


def absolute(path: str) -> str:
    """A path that means the same from any working directory. No path stays none."""
    return path and str(Path(path).expanduser().absolute())
