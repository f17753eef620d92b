"""Reads a list of files and labels, as people and spreadsheets save it."""

import collections
import csv
import io
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lapid_jax import text
from lapid_jax.data.archives import File, Parts
from lapid_jax.data.images import has_image_suffix
from lapid_jax.data.tree import Tree
from lapid_jax.errors import UserError

MAX_BYTES = 10**9
SUFFIXES = (".csv", ".tsv")
_FILE_COLUMNS = (
    "filename",
    "file_name",
    "image_name",
    "filepath",
    "file_path",
    "image_path",
    "path",
    "file",
    "image",
)
_LABEL_COLUMNS = ("label", "class_name", "class", "category")
_HEADER_LINES = 20


class Row(NamedTuple):
    """One file of a list."""

    line: int
    name: str
    label: str
    split: str


class Listed(NamedTuple):
    """A list's rows that have a label."""

    file: File
    rows: list[Row]
    unlabelled: int
    is_prediction: bool
    """Whether `lapid predict` wrote it, with paths from wherever it was run."""


def lines_of(file: File) -> list[str]:
    """A text file's lines."""
    with file.open("rb") as content:
        raw = content.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise UserError(f"{file} is over the limit of {MAX_BYTES // 10**9} GB for a list")
    return list(io.StringIO(text.decoded(raw, "windows-1252"), newline=None))


def _cells(row: Sequence[str]) -> list[str]:
    return [text.unscrambled(cell).strip() for cell in row]


def _header(lines: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """Its line, its delimiter and its names. A title may come first, and many locales use semicolons."""
    for number, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in ",;\t|":
            cells = _cells(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            names = [cell.lower().replace(" ", "_") for cell in cells]
            if set(names) & set(_FILE_COLUMNS) and set(names) & set(_LABEL_COLUMNS):
                return number, delimiter, names
    return None


def _rows(file: File, lines: Sequence[str], start: int, delimiter: str, names: list[str]) -> Iterator[Row]:
    columns = [next(name for name in known if name in names) for known in (_FILE_COLUMNS, _LABEL_COLUMNS)]
    if twice := [name for name in columns if names.count(name) > 1]:
        raise UserError(f"{file} has two columns called {twice[0]}; keep one")
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header, last_line = _cells(next(reader)), start + 1
    for cells in map(_cells, reader):
        line, last_line = last_line + 1, start + reader.line_num
        if not any(cells) or cells == header:
            continue
        named = dict(zip(names, cells, strict=False))
        name, label = (named.get(column, "") for column in columns)
        later_lines = [part for cell in cells for part in cell.split("\n")[1:]]
        swallows_rows = any(has_image_suffix(cell) for part in later_lines for cell in part.split(delimiter))
        if swallows_rows or "\n" in name + label:
            raise UserError(f"{file}, line {line}: a quote opens there, and is not closed on that line")
        if not name or any(cells[len(header) :]):
            raise UserError(f"{file}, line {line}: expected a file name and a label")
        yield Row(
            line,
            name.replace("\\", "/"),
            text.tidy(text.from_spreadsheet(unicodedata.normalize("NFC", label))),
            named.get("split", ""),
        )


def read_list(file: File) -> Listed | None:
    """None if it has no header with a column of files and one of labels."""
    lines = lines_of(file)
    try:
        if not (header := _header(lines)):
            return None
        rows = list(_rows(file, lines, *header))
    except csv.Error as error:
        raise UserError(f"cannot read {file}, where a quote may be left open: {error}") from error
    labelled = [row for row in rows if row.label]
    return Listed(file, labelled, len(rows) - len(labelled), is_prediction="probability" in header[2])


def needs_header(file: File) -> UserError:
    """The error for a file that should be a list."""
    return UserError(
        f"{file} needs to be a CSV with a header row that has the columns filename and label; "
        "if it gives no labels, move it away or give --class-depth"
    )


def _parts(name: str) -> Parts:
    return PurePosixPath(unicodedata.normalize("NFC", name)).parts


def _missing(listed: Listed, row: Row, fault: str = "is missing") -> UserError:
    return UserError(f"{listed.file}, line {row.line}: {row.name} {fault}")


def by_ending(files: Mapping[Parts, File], listed: Listed, folder: Parts = ()) -> list[File]:
    """Each row's file. Names lead from the list's `folder`; if none does, each is the end of one file's place."""
    names = [_parts(row.name) for row in listed.rows]
    is_direct = any((*folder, *name) in files for name in names)
    lengths = set() if is_direct else {len(name) + extra for name in names for extra in (0, 1)}
    endings = collections.defaultdict(list)
    for parts in files:
        for length in (length for length in lengths if length <= len(parts)):
            endings[parts[-length:]].append(parts)
    found = []
    for row, name in zip(listed.rows, names, strict=True):
        direct = [(*folder, *name)] if (*folder, *name) in files else []
        matches = direct or endings.get((row.label, *name)) or endings.get(name, [])
        if len(matches) != 1:
            raise _missing(listed, row, "could be any of several files" if matches else "is missing")
        found.append(files[matches[0]])
    return found


def on_disk(listed: Listed) -> list[File]:
    """Each row's file, for a list that is not in an archive. Paths start at its folder or at the working one."""
    home = Path(str(listed.file)).parent
    attempts = [[base / row.name for row in listed.rows] for base in (home, Path())]
    complete = [paths for paths in attempts if all(map(os.path.isfile, paths))]
    if len(complete) == 2 and listed.is_prediction and not all(map(Path.samefile, *complete)):
        raise UserError(
            f"the paths in {listed.file} lead to other files from its folder than from here; make them absolute"
        )
    if complete:
        return [*complete[0]]
    if not listed.is_prediction and not any(map(_leads_out, listed.rows)):
        return by_ending(Tree.scan(home).files, listed)
    nearest = max(attempts, key=lambda paths: sum(map(os.path.isfile, paths)))
    raise _missing(listed, listed.rows[list(map(os.path.isfile, nearest)).index(False)])


def _leads_out(row: Row) -> bool:
    return row.name.startswith(("/", "../"))


def files_of(listed: Listed, tree: Tree, folder: Parts) -> list[File]:
    """Each row's file, for a list in that folder of a tree."""
    leads_out = listed.is_prediction or any(map(_leads_out, listed.rows))
    return (
        on_disk(listed)
        if leads_out and isinstance(listed.file, Path)
        else by_ending(tree.files, listed, folder)
    )
