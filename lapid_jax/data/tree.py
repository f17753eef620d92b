"""The files under a path, with archives opened and operating-system litter left out."""

import hashlib
import logging
import os
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lapid_jax.data.archives import File, Parts, Spool, archive_stem, members
from lapid_jax.errors import UserError

MAX_DEPTH = 32
MAX_FILES = 5_000_000
MAX_ARCHIVE_NESTING = 2

_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"})

log = logging.getLogger(__name__)


def is_content(name: str) -> bool:
    """False for hidden files, and what file managers leave behind."""
    return not name.startswith(".") and name.lower() not in _LITTER


def _composed(parts: Parts) -> Parts:
    # macOS stores accents decomposed; the same name must be the same class everywhere.
    return tuple(unicodedata.normalize("NFC", part) for part in parts)


def walk(
    folder: Path,
    wanted: Callable[[str], bool] = is_content,
    _parents: Parts = (),
    _inside: tuple[Path, ...] = (),
) -> Iterator[tuple[Parts, Path, bool]]:
    """`(names below folder, path, is a folder)` for everything wanted under `folder`, in sorted order."""
    if len(_parents) > MAX_DEPTH:
        raise UserError(f"{folder} is over {MAX_DEPTH} folders deep")
    inside = (*_inside, folder.resolve())
    with os.scandir(folder) as listing:
        entries = sorted((entry for entry in listing if wanted(entry.name)), key=lambda entry: entry.name)
    for entry in entries:
        parts, path = (*_parents, *_composed((entry.name,))), folder / entry.name
        is_folder = path.is_dir() if entry.is_symlink() else entry.is_dir()
        if is_folder and entry.is_symlink() and any(above.is_relative_to(path.resolve()) for above in inside):
            log.warning("passed over %s, which links back to a folder above it", path)
            continue
        yield parts, path, is_folder
        if is_folder:
            yield from walk(path, wanted, parts, inside)


@dataclass
class Tree:
    """Files and folders by their names below the root."""

    root: Path
    wanted: Callable[[str], bool] = is_content
    """Whether to look at a file or folder of that name."""
    files: dict[Parts, File] = field(default_factory=dict)
    folders: set[Parts] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    """What its readers want the user to know."""

    @classmethod
    def scan(cls, root: Path, wanted: Callable[[str], bool] = is_content) -> "Tree":
        """Lists a folder, or takes a single file as a folder holding only it."""
        if not root.exists():
            raise UserError(f"{root} does not exist")
        tree = cls(root, wanted)
        for parts, path, is_folder in walk(root, wanted) if root.is_dir() else [((root.name,), root, False)]:
            tree._add(parts, None if is_folder else path)
        return tree

    def _add(self, parts: Parts, file: File | None) -> None:
        if file is None:
            self.folders.add(parts)
        elif self.files.setdefault(parts, file) is not file:
            raise UserError(f"{file} and {self.files[parts]} have the same name; rename or remove one")
        if len(self.files) + len(self.folders) > MAX_FILES or len(parts) > MAX_DEPTH + 1:
            raise UserError(
                f"{self.root} holds over {MAX_FILES:,} files, or is over {MAX_DEPTH} folders deep"
            )

    def beside(self, parts: Parts, name: str) -> File | None:
        """The file of that name in the same folder."""
        return self.files.get((*parts[:-1], name))

    def fingerprint(self) -> str:
        """Changes when anything on disk is added, removed, renamed or rewritten."""
        digest = hashlib.sha256(repr(sorted(self.folders)).encode())
        for parts, file in self.files.items():
            digest.update(ascii((parts, stamp(Path(str(file))))).encode())
        return digest.hexdigest()

    def archives(self) -> list[Parts]:
        """Those that have not been opened."""
        return [parts for parts in self.files if archive_stem(parts[-1])]

    def open_archives(self, spool: Spool) -> None:
        """Replaces each archive by a folder of its name, less one wrapping folder."""
        for _ in range(MAX_ARCHIVE_NESTING):
            for parts in self.archives():
                folder = (*parts[:-1], archive_stem(parts[-1]) or "")
                self._open(self.files.pop(parts), parts if folder in self.folders else folder, spool)
        if self.archives():
            raise UserError(f"{self.root} has archives nested over {MAX_ARCHIVE_NESTING} deep")

    def _open(self, archive: File, folder: Parts, spool: Spool) -> None:
        inner = Tree(Path(str(archive)))
        for parts, member in members(archive, spool, lambda parts: all(map(self.wanted, parts))):
            inner.files.pop(_composed(parts), None)  # The last of a name counts, as in unpacking.
            inner._add(_composed(parts), member)
        tops = {parts[0] for parts in (*inner.files, *inner.folders) if parts}
        # Files that lie directly in the one folder may owe their class to its name or to the archive's, so both stay.
        has_folders = any(len(parts) > 2 for parts in inner.files)
        wrapped = (
            len(tops) == 1
            and all(len(parts) > 1 for parts in inner.files)
            and (has_folders or tops == {folder[-1]})
        )
        for parts, file in [((), None), *dict.fromkeys(inner.folders).items(), *inner.files.items()]:
            whole = (*folder, *(parts[1:] if wrapped else parts))
            self._add(whole, file)
            self.folders.update(whole[:length] for length in range(1, len(whole)))


def stamp(path: Path) -> tuple[int, ...]:
    """What changes when a file is rewritten. A broken link has nothing."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
