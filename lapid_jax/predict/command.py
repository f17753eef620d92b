"""`lapid predict`: a table or a CSV, and a contact sheet."""

import contextlib
import csv
import heapq
import logging
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from lapid_jax import run_folder, text
from lapid_jax.data.classes import image_files
from lapid_jax.data.images import ImageShape, Picture, read_image
from lapid_jax.data.tree import archive_stem
from lapid_jax.errors import UserError, some
from lapid_jax.files import replacing
from lapid_jax.models.pretrained import WEIGHTS_FILE
from lapid_jax.predict.predictor import DEFAULT_WEIGHTS, Prediction, learn, support_classes

SHEET_IMAGES = 96
_HEADER = "path,label,probability"

log = logging.getLogger(__name__)


def _is_run(path: Path) -> bool:
    return path.suffix == ".safetensors" or any(
        (path / n).exists() for n in (run_folder.CHECKPOINTS, run_folder.METRICS)
    )


@contextlib.contextmanager
def _csv_writer(path: Path) -> Iterator[Callable[[Prediction], object]]:
    with (
        replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(_HEADER.split(","))

        def write(prediction: Prediction) -> None:
            name = str(prediction.path)
            # "./" disarms a path and leaves it a path.
            name = name if text.spreadsheet(name) == name else f"./{name}"
            writer.writerow([name, text.spreadsheet(prediction.label), f"{prediction.probability:.4f}"])

        yield write


@contextlib.contextmanager
def _table_writer(classes: Sequence[str]) -> Iterator[Callable[[Prediction], object]]:
    width = max(len(text.printable(name)) for name in ["label", *classes])
    print(f"{'label':{width}}  probability  path")
    yield lambda p: print(
        f"{text.printable(p.label):{width}}  {p.probability:11.3f}  {text.printable(str(p.path))}"
    )


def _check_apart(classes: Mapping[str, Sequence[Picture]], queries: Sequence[Path]) -> None:
    """A folder of unlabelled images inside the support would be a class, and win its own images."""
    wanted = {query.resolve() for query in queries}

    def is_query(example: Picture) -> bool:
        return isinstance(example, Path) and not wanted.isdisjoint([real := example.resolve(), *real.parents])

    queried = [name for name, examples in classes.items() if all(map(is_query, examples))]
    if 0 < len(queried) < len(classes):
        raise UserError(
            f"the images to classify are inside --support, where they make up the class {some(queried)}; "
            "move them out of it"
        )


def _check_csv(path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise UserError(f"--output needs a name that ends in .csv, got {path}")
    if path.exists():
        with path.open("rb") as existing:
            if existing.readline(100).rstrip() not in (_HEADER.encode(), b""):
                raise UserError(
                    f"{path} exists and is not as `lapid predict` wrote it; choose another --output"
                )


def _check_sheet(path: Path) -> None:
    from lapid_jax.report.drawing import SIGNATURE

    if path.suffix.lower() != ".png":
        raise UserError(f"--sheet needs a name that ends in .png, got {path}")
    if path.exists():
        # `--sheet photos/*.png` must not replace the first photo.
        with Image.open(path) as existing:
            if not SIGNATURE.items() <= existing.info.items():
                raise UserError(f"{path} exists and is not a contact sheet")


def _draw_sheet(path: Path, predictions: list[Prediction], total: int, classes: list[str]) -> None:
    from lapid_jax.report.drawing import panels

    with panels(path, len(predictions), 8, (1.6, 2.2)) as axes:
        if total > len(predictions):
            axes[0].figure.suptitle(f"The {len(predictions)} least certain of {total} images")
        for axis, (file, label, probability) in zip(
            axes, sorted(predictions, key=lambda p: (p.label, p.probability)), strict=True
        ):
            assert file is not None
            axis.imshow(read_image(file, ImageShape(160, 3)))
            # Numbered, since the font draws some scripts as identical boxes.
            name = f"{classes.index(label) + 1}. {text.printable(label)}"
            axis.set(
                title=f"{textwrap.fill(name, 18, max_lines=2)}\n{probability:.0%}",
                xticks=[],
                yticks=[],
            )
            axis.set_xlabel(text.printable(str(file))[-26:], fontsize=6)


def predict(
    inputs: Sequence[Path], support: Path, weights: str | None, output: Path | None, sheet: Path | None
) -> None:
    """Classifies `inputs`, the first of which may be the model. Unreadable images are named, and fail it at the end."""
    if missing := [path for path in inputs if not path.exists()]:
        raise UserError(f"{some(missing)} does not exist")
    run, images = (inputs[0], inputs[1:]) if _is_run(inputs[0]) else (None, inputs)
    if run is None and weights is None and (inputs[0] / WEIGHTS_FILE).exists():
        weights, images = str(inputs[0]), inputs[1:]
    if not images:
        raise UserError("name at least one image or folder to classify")
    for path in images:
        if archive_stem(path.name) and path.is_file():
            raise UserError(f"unpack {path} first: only --support may be an archive")
        next(image_files(path))  # A folder with no images fails now, not after adapting.
    if output:
        _check_csv(output)
    if sheet:
        _check_sheet(sheet)
    with support_classes(support) as classes:
        _check_apart(classes, images)
        predictor = learn(classes, run, weights=weights)
    counts = (f"{text.printable(name)} ({len(examples)})" for name, examples in classes.items())
    log.info(
        "adapted %s to %d classes: %s", run or weights or DEFAULT_WEIGHTS, len(classes), some(counts, 20)
    )
    doubtful: list[tuple[float, int, Prediction]] = []
    count = faults = 0

    def note_fault(message: str) -> None:
        nonlocal faults
        faults += 1
        log.error("cannot read %s", text.printable(message))

    with _csv_writer(output) if output else _table_writer(predictor.classes) as write:
        predictions = tqdm(
            predictor.classify(images, note_fault),
            unit="image",
            leave=False,
            disable=None if output else True,
        )
        for count, prediction in enumerate(predictions, 1):
            write(prediction)
            keep = heapq.heappush if len(doubtful) < SHEET_IMAGES else heapq.heappushpop
            keep(doubtful, (-prediction.probability, count, prediction))
        if not count:  # Raised here, so that an earlier CSV is kept.
            raise UserError("none of the images could be read")
    if output:
        log.info("wrote %d predictions to %s", count, output)
    if sheet and doubtful:
        _draw_sheet(sheet, [prediction for _, _, prediction in doubtful], count, predictor.classes)
    if faults:
        raise UserError(
            f"{faults} image(s) could not be read, and are named above; the other {count} were classified"
        )
