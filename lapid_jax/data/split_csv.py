"""Reads a split's list of files and labels, as people and spreadsheets save it."""

import csv
import io
import unicodedata
from pathlib import Path

from lapid_jax.errors import UserError

_FILE_COLUMNS = ("filename", "file_name", "image_name", "file", "image", "path")
_LABEL_COLUMNS = ("label", "class_name", "class")


def read_split_csv(path: Path) -> list[tuple[int, str, str]]:
    """`(line number, file name, label)` for each row under the header."""
    try:
        lines = list(io.StringIO(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8; save it as "CSV UTF-8"') from None
    try:
        start, delimiter, columns = _header(path, lines)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        header, rows = _cells(next(reader)), []
        for cells in map(_cells, reader):
            if any(cells) and cells != header:
                name, label = (cells[column] if column < len(cells) else "" for column in columns)
                if not name or not label or any(cells[len(header) :]):
                    raise UserError(
                        f"{path}, line {start + reader.line_num}: expected a file name and a label"
                    )
                rows.append((start + reader.line_num, name.replace("\\", "/"), " ".join(label.split())))
    except csv.Error as error:
        raise UserError(f"cannot read {path}: {error}") from error
    return rows


def _cells(row: list[str]) -> list[str]:
    return [unicodedata.normalize("NFC", cell.strip()) for cell in row]


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[int]]:
    # A title or blank rows may come first, and many locales separate with semicolons.
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            cells = _cells(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            names = [cell.lower().replace(" ", "_") for cell in cells]
            found = [
                [names.index(n) for n in known if n in names] for known in (_FILE_COLUMNS, _LABEL_COLUMNS)
            ]
            if all(found):
                return number, delimiter, [columns[0] for columns in found]
    raise UserError(
        f"{path} needs a header row with the columns filename and label; if it lists no images, move it away"
    )
