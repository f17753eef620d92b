"""Files inside zip and tar archives, read where they lie."""

import functools
import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from lapid_jax import text
from lapid_jax.errors import UserError

MAX_UNPACKED_BYTES = 200 * 10**9
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_FAULTS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, OSError)
_UTF8_FLAG = 0x800

Parts = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Member:
    """A file within another. It has the few methods of a `Path` that readers need."""

    place: str
    """As the user would name it."""
    opener: Callable[[], IO[bytes]]

    def __str__(self) -> str:
        return self.place

    @property
    def name(self) -> str:
        """The last part of its place."""
        return self.place.rpartition("/")[2]

    def open(self, mode: str = "rb") -> IO[bytes]:
        """A new reader of it."""
        return self.opener()

    def read_bytes(self) -> bytes:
        """All of it."""
        with self.opener() as file:
            return file.read()


File = Path | Member


class _Window(io.RawIOBase):
    """A run of another file's bytes."""

    def __init__(self, whole: IO[bytes], start: int, size: int) -> None:
        self._whole, self._start, self._size, self._position = whole, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._whole.seek(self._start + self._position)
        data = self._whole.read(max(min(len(buffer), self._size - self._position), 0))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._whole.close()
        super().close()


def part_of(whole: File, start: int, size: int, place: str) -> Member:
    """Those bytes of a file, as a file."""
    return Member(place, lambda: io.BufferedReader(_Window(whole.open("rb"), start, size)))


class Spool:
    """One temporary file for all that cannot be read in place, such as the members of a compressed tar."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.room = min(MAX_UNPACKED_BYTES, shutil.disk_usage(scratch).free)

    def take(self, size: int, place: str) -> None:
        """Counts that many unpacked bytes against the limit."""
        self.room -= size
        if self.room < 0:
            raise UserError(
                f"{place} unpacks to over the limit, which is {MAX_UNPACKED_BYTES // 10**9} GB or the free disk space"
            )

    def add(self, content: IO[bytes], place: str) -> Member:
        """A copy of that content."""
        path = self.scratch / "spool"
        with path.open("ab") as file:
            start = file.tell()
            shutil.copyfileobj(content, file)
            return part_of(path, start, file.tell() - start, place)

    def on_disk(self, file: File) -> Path:
        """For a library that takes only a path."""
        if isinstance(file, Path):
            return file
        with file.open() as content, tempfile.NamedTemporaryFile(dir=self.scratch, delete=False) as copy:
            shutil.copyfileobj(content, copy)
        return Path(copy.name)


def archive_stem(name: str) -> str | None:
    """An archive's name without its suffix, or None for any other file."""
    return next((name[: -len(suffix)] for suffix in _SUFFIXES if name.lower().endswith(suffix)), None)


def _parts(archive: File, name: str) -> Parts:
    parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
    if ".." in parts:
        raise UserError(f"{archive} holds {name}, which points outside the archive")
    return parts


Listing = Iterator[tuple[Parts, Member | None]]


def _of_zip(archive: File, spool: Spool, wanted: Callable[[Parts], bool]) -> Listing:
    # It stays open for as long as any of its members is kept.
    zipped = zipfile.ZipFile(archive if isinstance(archive, Path) else archive.open())
    for entry in zipped.infolist():
        name = entry.filename
        if (
            not entry.flag_bits & _UTF8_FLAG and not name.isascii()
        ):  # macOS writes UTF-8, and Windows a code page.
            name = text.decoded(name.encode("cp437"), "cp850")
        if not wanted(parts := _parts(archive, name)):
            continue
        member = Member(f"{archive}/{'/'.join(parts)}", functools.partial(zipped.open, entry))
        spool.take(entry.file_size, str(archive))
        if archive_stem(name):  # Seeking in a compressed stream starts it again.
            with member.open() as content:
                member = spool.add(content, member.place)
        yield parts, None if name.endswith(("/", "\\")) else member


def _of_tar(archive: File, spool: Spool, wanted: Callable[[Parts], bool]) -> Listing:
    with archive.open("rb") as file, tarfile.open(fileobj=file) as tarred:
        for entry in tarred:
            if not wanted(parts := _parts(archive, entry.name)):
                continue
            place = f"{archive}/{'/'.join(parts)}"
            if entry.isdir():
                yield parts, None
            elif not entry.isfile():
                raise UserError(f"{archive} holds a link or device, {entry.name}; unpack it yourself")
            elif tarred.fileobj is file and not entry.issparse():
                yield parts, part_of(archive, entry.offset_data, entry.size, place)
            else:
                spool.take(entry.size, str(archive))
                yield parts, spool.add(tarred.extractfile(entry) or io.BytesIO(), place)
        # tarfile takes a file that is cut at a header for a whole one, which would end in zeros.
        tarred.fileobj.seek(tarred.offset)
        if tarred.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is cut short")


def members(archive: File, spool: Spool, wanted: Callable[[Parts], bool]) -> Listing:
    """The names of each wanted file with the file, and of each wanted folder with None."""
    try:
        yield from (_of_zip if archive.name.lower().endswith(".zip") else _of_tar)(archive, spool, wanted)
    except (*_FAULTS, UnicodeError) as error:
        raise UserError(f"cannot unpack {archive}: {str(error).splitlines()[0]}") from error
