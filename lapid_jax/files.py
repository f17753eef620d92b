"""Where the cache is, and how a file is written without ever being seen half done."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """`$LAPID_CACHE`, or the platform's cache folder. Everything in it can be made again."""
    return Path(os.environ.get("LAPID_CACHE") or platformdirs.user_cache_dir("lapid_jax")).absolute()


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces `path` in one step, so that a crash or a full disk leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
