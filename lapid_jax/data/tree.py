"""The files under a path, with archives unpacked and operating-system litter left out."""

import contextlib
import hashlib
import lzma
import os
import shutil
import tarfile
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

from lapid_jax.errors import UserError

MAX_DEPTH = 32
MAX_FILES = 5_000_000
MAX_ARCHIVE_BYTES = 200 * 10**9
MAX_ARCHIVE_NESTING = 2

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"})

Parts = tuple[str, ...]


def is_litter(name: str) -> bool:
    """Hidden files, and what file managers leave behind."""
    return name.startswith(".") or name.lower() in _LITTER


def archive_stem(name: str) -> str | None:
    """An archive's name without its suffix, or None for any other file."""
    return next((name[: -len(suffix)] for suffix in _ARCHIVE_SUFFIXES if name.lower().endswith(suffix)), None)


def walk(
    folder: Path, _parents: Parts = (), _inside: frozenset[Path] = frozenset()
) -> Iterator[tuple[Parts, Path, bool]]:
    """`(names below folder, path, is a folder)` for everything under `folder`, in sorted order."""
    real = folder.resolve()
    if real in _inside or len(_parents) > MAX_DEPTH:
        raise UserError(f"{folder} links back to a folder above it, or is over {MAX_DEPTH} folders deep")
    with os.scandir(folder) as listing:
        entries = sorted((entry.name, entry.is_dir()) for entry in listing if not is_litter(entry.name))
    for name, is_folder in entries:
        # macOS stores accents decomposed; the same name must be the same class everywhere.
        parts = (*_parents, unicodedata.normalize("NFC", name))
        yield parts, folder / name, is_folder
        if is_folder:
            yield from walk(folder / name, parts, _inside | {real})


@dataclass
class Tree:
    """Files and folders by their names below the root."""

    root: Path
    files: list[tuple[Parts, Path]] = field(default_factory=list)
    folders: set[Parts] = field(default_factory=set)
    origins: dict[Path, Path] = field(default_factory=dict)
    """The archive that each unpacked folder came from."""

    @classmethod
    def scan(cls, root: Path) -> "Tree":
        """Lists a folder, or takes a single file as a folder holding only it."""
        if not root.exists():
            raise UserError(f"{root} does not exist")
        tree = cls(root)
        if root.is_dir():
            tree._add(root, ())
        else:
            tree.files.append(((root.name,), root))
        return tree

    def _add(self, folder: Path, parents: Parts) -> None:
        for parts, path, is_folder in walk(folder, parents):
            if is_folder:
                self.folders.add(parts)
            else:
                self.files.append((parts, path))
            if len(self.files) > MAX_FILES:
                raise UserError(f"{self.root} holds over {MAX_FILES:,} files")

    def fingerprint(self) -> str:
        """Changes when anything is added, removed, renamed or rewritten."""
        digest = hashlib.sha256(repr(sorted(self.folders)).encode())
        for parts, path in self.files:
            status = path.stat()
            digest.update(repr((parts, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        return digest.hexdigest()

    def unpack(self, scratch: Path) -> bool:
        """Replaces each archive by a folder of its name, less one wrapping folder. True if there was any."""
        room = min(MAX_ARCHIVE_BYTES, shutil.disk_usage(scratch).free)
        for level in range(MAX_ARCHIVE_NESTING + 1):
            archives = [(parts, path) for parts, path in self.files if archive_stem(parts[-1])]
            if not archives:
                return level > 0
            if level == MAX_ARCHIVE_NESTING:
                break
            self.files = [(parts, path) for parts, path in self.files if not archive_stem(parts[-1])]
            for parts, path in archives:
                folder = Path(tempfile.mkdtemp(dir=scratch))
                self.origins[folder] = Path(self.as_given(str(path)))
                room -= _extract(path, folder, room, MAX_FILES - len(self.files))
                top = list(folder.iterdir())
                parents = (*parts[:-1], archive_stem(parts[-1]) or "")
                self.folders.add(parents)
                self._add(top[0] if len(top) == 1 and top[0].is_dir() else folder, parents)
        raise UserError(f"{self.root} has archives nested over {MAX_ARCHIVE_NESTING} deep")

    def as_given(self, message: str) -> str:
        """`message`, with unpacked files named by their place in the user's archive."""
        for folder, archive in self.origins.items():
            message = message.replace(str(folder), str(archive))
        return message

    @contextlib.contextmanager
    def named_as_given(self) -> Iterator[None]:
        """Applies `as_given` to any error."""
        try:
            yield
        except UserError as error:
            raise UserError(self.as_given(str(error))) from error


def _extract(archive: Path, folder: Path, room: int, most_files: int) -> int:
    """Unpacks plain files and folders, never outside `folder`. Returns the bytes written."""
    written = 0

    def check(size: int, count: int) -> None:
        if size > room or count > most_files:
            raise UserError(
                f"{archive} unpacks to over {room / 1e9:.0f} GB or {MAX_FILES:,} files "
                f"(the limit is {MAX_ARCHIVE_BYTES // 10**9} GB, or the free disk space)"
            )

    def write(name: str, content: IO[bytes] | None) -> None:
        parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
        if ".." in parts:
            raise UserError(f"{archive} holds {name}, which points outside the archive")
        if not any(map(is_litter, parts)):
            target = folder.joinpath(*parts)
            (target.parent if content else target).mkdir(parents=True, exist_ok=True)
            if content:
                with content, target.open("wb") as file:
                    shutil.copyfileobj(content, file)

    try:
        if archive.suffix.lower() == ".zip":
            # macOS writes UTF-8 names without flagging them.
            with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zipped:
                written = sum(entry.file_size for entry in zipped.infolist())
                check(written, len(zipped.infolist()))
                for entry in zipped.infolist():
                    write(
                        entry.filename, None if entry.filename.endswith(("/", "\\")) else zipped.open(entry)
                    )
        else:
            with tarfile.open(archive) as tarred:
                for count, member in enumerate(tarred, 1):
                    written += member.size
                    check(written, count)
                    if not (member.isfile() or member.isdir()):
                        raise UserError(
                            f"{archive} holds a link or device, {member.name}; unpack it yourself"
                        )
                    write(member.name, tarred.extractfile(member))
    except UnicodeDecodeError:
        raise UserError(f"{archive} has file names that are not UTF-8; unpack it yourself") from None
    except (
        zipfile.BadZipFile,
        tarfile.TarError,
        zlib.error,
        lzma.LZMAError,
        EOFError,
        RuntimeError,
        OSError,
    ) as error:
        raise UserError(f"cannot unpack {archive}: {str(error).splitlines()[0]}") from error
    return written
