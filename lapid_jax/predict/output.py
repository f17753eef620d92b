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
from lapid_jax.predict.predictor import Prediction

Writer = Callable[[Prediction], object]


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


@contextlib.contextmanager
def csv_writer(path: Path) -> Iterator[Writer]:
    """The file appears when the context ends well. An example's row has no probability."""
    with replacing(path) as draft:
        with draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["path", "label", "probability"])

            def write(prediction: Prediction) -> None:
                name = str(prediction.path)
                # "./" disarms a path and leaves it a path.
                name = name if text.spreadsheet(name) == name else f"./{name}"
                probability = "" if math.isnan(prediction.probability) else f"{prediction.probability:.4f}"
                writer.writerow([name, text.spreadsheet(prediction.label), probability])

            yield write
        check_csv(path)  # It may have been edited while the images were classified.
        written = _digest(draft)
    with contextlib.suppress(OSError):  # Without the receipt, the file is merely never replaced.
        write_whole(_receipt(path), written)


@contextlib.contextmanager
def table_writer(classes: Sequence[str]) -> Iterator[Writer]:
    """To the terminal."""
    width = max(len(text.printable(name)) for name in ["label", *classes])
    print(f"{'label':{width}}  probability  path")

    def write(prediction: Prediction) -> None:
        path, label, probability = prediction
        certainty = "example" if math.isnan(probability) else f"{probability:.3f}"
        print(f"{text.printable(label):{width}}  {certainty:>11}  {text.printable(str(path))}")

    yield write
