"""A folder in Google Cloud Storage, as a local copy that is sent back. Its readers see only local files."""

import contextlib
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from lapid_jax.errors import UserError
from lapid_jax.files import local

_OWNER = ".owner"
# Sending takes seconds, and an accelerator may reach a checkpoint as often.
_PAUSE_SECONDS = 30


def in_bucket(path: str | Path) -> str:
    """`BUCKET/NAME` of a `gs://` URL, which `Path` may have left with one slash. Of anything else, nothing."""
    match = re.fullmatch(r"gs:/+(.+?)/*", str(path))
    return match[1] if match else ""


def _rank(name: str) -> tuple[bool, bool, str]:
    """However far sending gets, no checkpoint is ahead of the log, and no result ahead of the checkpoints."""
    return name == "results.json", name.startswith("checkpoints/"), name


class Folder:
    """A folder of this machine, which needs no copy."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)

    def claim(self) -> None:
        """Makes this process the one that may `send`."""

    def send(self, now: bool = True) -> None:
        """Stores what has changed. Unless `now`, it passes if it has just done so."""


class _Mirror(Folder):
    def __init__(self, remote: str, scratch: Path) -> None:
        try:
            # The class that the package exports also calls a service that emulators lack.
            from gcsfs.core import GCSFileSystem
        except ImportError:
            raise UserError('gs:// needs an extra: pip install "lapid_jax[gcs]"') from None
        self.path, self.name, self._remote = scratch / "run", f"gs://{remote}", remote
        self._token, self._sent_at = b"", time.monotonic()
        with self._reaching():
            token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None
            self._store = GCSFileSystem(token=token, use_listings_cache=False, skip_instance_cache=True)
            self._fetch()

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Those of HTTP and of credentials share no base class.
            raise UserError(f"cannot use {self.name}: {type(error).__name__}: {error}") from error

    def _stamps(self) -> dict[str, tuple[int, int]]:
        files = {
            path.relative_to(self.path).as_posix(): path for path in self.path.rglob("*") if path.is_file()
        }
        return {
            name: (path.stat().st_size, path.stat().st_mtime_ns)
            for name, path in files.items()
            if not name.startswith(".")
        }

    def _listing(self) -> dict[str, str]:
        """Each object by its name in the folder, less a console's folder markers and names that no file could have."""
        found = {
            remote.removeprefix(self._remote).lstrip("/"): remote for remote in self._store.find(self._remote)
        }
        return {
            name: remote
            for name, remote in found.items()
            if not remote.endswith("/") and name != _OWNER and ".." not in name.split("/")
        }

    def _fetch(self) -> None:
        for name, remote in self._listing().items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # A running job drops its old checkpoints.
                (self.path / name).write_bytes(self._store.cat_file(remote))
        self._stored = self._stamps()

    def claim(self) -> None:
        # A host that is gone can release no lock, so the later start wins, and the earlier stops when it next sends.
        self._token = uuid.uuid4().hex.encode()
        with self._reaching():
            self._store.pipe_file(f"{self._remote}/{_OWNER}", self._token)
            now = self._listing()
        # That one may have gone on since the copy was made. Its later checkpoints and result give way to ours.
        ours = (
            name for name in now if name in self._stored or name.startswith(("checkpoints/", "results.json"))
        )
        self._stored = dict.fromkeys(ours, (-1, -1))

    def send(self, now: bool = True) -> None:
        if not now and time.monotonic() - self._sent_at < _PAUSE_SECONDS:
            return
        if (stamps := self._stamps()) == self._stored:
            return
        gone = self._stored.keys() - stamps.keys()
        old_checkpoints = {name for name in gone if name.startswith("checkpoints/")}
        with self._reaching():
            if self._token and self._store.cat_file(f"{self._remote}/{_OWNER}") != self._token:
                raise UserError(f"another process has taken over training in {self.name}")
            self._remove(gone - old_checkpoints)
            for name in sorted(stamps, key=_rank):
                if stamps[name] != self._stored.get(name):
                    self._store.pipe_file(f"{self._remote}/{name}", (self.path / name).read_bytes())
            self._remove(old_checkpoints)
        self._stored, self._sent_at = stamps, time.monotonic()

    def _remove(self, names: set[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._store.rm_file(f"{self._remote}/{name}")


@contextlib.contextmanager
def opened(place: str | Path) -> Iterator[Folder]:
    """A local folder or file, or a copy of one in a bucket. Any other URL is refused."""
    if not (remote := in_bucket(place)):
        yield Folder(local(place))
        return
    with tempfile.TemporaryDirectory(prefix="lapid-") as scratch:
        mirror = _Mirror(remote, Path(scratch))
        try:
            yield mirror
        except UserError as error:
            error.args = (str(error).replace(str(mirror.path), mirror.name),)
            raise
