"""Predictions as a table or a CSV. A CSV that a person has edited is never replaced."""

import contextlib
import csv
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lapid_jax import text
from lapid_jax.errors import UserError
from lapid_jax.files import cache_folder, local, replacing, write_whole
from lapid_jax.predict.predictor import Details

NO_CLASS = "(none)"
Writer = Callable[[Details], object]


def _receipt(path: Path) -> Path:
    """Where the digest of what we last wrote to that path is kept."""
    return cache_folder() / "outputs" / hashlib.sha256(bytes(path.resolve())).hexdigest()


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def check_csv(path: Path) -> None:
    """Refuses to replace any file but an untouched one of our own."""
    if local(path).suffix.lower() != ".csv":
        raise UserError(f"--output needs a name that ends in .csv, got {path}")
    untouched = path.exists() and _receipt(path).exists() and _receipt(path).read_bytes() == _digest(path)
    if path.exists() and path.stat().st_size and not untouched:
        raise UserError(
            f"{path} exists, and may hold corrections: choose another --output. To learn from it, add --support {path}"
        )


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.4f}"
    return text.spreadsheet(str(value))


@contextlib.contextmanager
def csv_writer(path: Path) -> Iterator[Writer]:
    """The file appears when the context ends well. An example's row has no numbers, and one of no class no label."""
    with replacing(path) as draft:
        with draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(Details._fields)

            def write(found: Details) -> None:
                name = str(found.path)
                # "./" disarms a path and leaves it a path.
                name = name if text.spreadsheet(name) == name else f"./{name}"
                writer.writerow([name, *map(_cell, found[1:])])

            yield write
        check_csv(path)  # It may have been edited while the images were classified.
        written = _digest(draft)
    with contextlib.suppress(OSError):  # Without the receipt, the file is merely never replaced.
        write_whole(_receipt(path), written)


@contextlib.contextmanager
def table_writer(classes: Sequence[str], with_match: bool) -> Iterator[Writer]:
    """To the terminal."""
    width = max(len(text.printable(name)) for name in ["label", NO_CLASS, *classes])

    def line(label: str, certainty: str, match: str, path: str) -> None:
        match_column = [f"{match:>5}"] if with_match else []
        print(f"{label:{width}}", f"{certainty:>11}", *match_column, path, sep="  ")

    line("label", "probability", "match", "path")

    def write(found: Details) -> None:
        is_example = math.isnan(found.probability)
        numbers = ("example", "") if is_example else (f"{found.probability:.3f}", f"{found.match:.2f}")
        line(text.printable(found.label or NO_CLASS), *numbers, text.printable(str(found.path)))

    yield write
