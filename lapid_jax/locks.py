"""A lock that no dead process keeps, on any file system."""

import contextlib
import errno
from pathlib import Path

import filelock

LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def exclusive(path: Path, wait: bool) -> contextlib.AbstractContextManager[object]:
    """Takes the lock at `path`. If a live process has it, this waits or raises `filelock.Timeout`."""
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=wait)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    # As on Lustre without its flock option. A plain marker file would outlive a job that was killed on another host.
    lease = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
    return lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS)
