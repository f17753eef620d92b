"""`lapid predict`: a table or a CSV, and a contact sheet."""

import heapq
import logging
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from lapid_jax import run_folder, text
from lapid_jax.data.archives import archive_stem
from lapid_jax.data.classes import by_class
from lapid_jax.data.images import ImageShape, read_image
from lapid_jax.errors import UserError, some
from lapid_jax.files import local
from lapid_jax.models.pretrained import WEIGHTS_FILE
from lapid_jax.predict.output import check_csv, csv_writer, table_writer
from lapid_jax.predict.predictor import DEFAULT_WEIGHTS, Prediction, Predictor, learn
from lapid_jax.predict.support import apart, examples_of

SHEET_IMAGES = 96

log = logging.getLogger(__name__)


def _is_run(path: Path) -> bool:
    return path.suffix == ".safetensors" or any(
        (path / n).exists() for n in (run_folder.CHECKPOINTS, run_folder.METRICS)
    )


def _check_sheet(path: Path) -> None:
    from lapid_jax.report.drawing import SIGNATURE

    if local(path).suffix.lower() != ".png":
        raise UserError(f"--sheet needs a name that ends in .png, got {path}")
    if path.exists():
        # `--sheet photos/*.png` must not replace the first photo.
        with Image.open(path) as existing:
            if not SIGNATURE.items() <= existing.info.items():
                raise UserError(f"{path} exists and is not a contact sheet")


def _draw_sheet(path: Path, predictions: list[Prediction], total: int, predictor: Predictor) -> None:
    from lapid_jax.report.drawing import panels

    with panels(path, len(predictions), 8, (1.6, 2.2)) as axes:
        if total > len(predictions):
            axes[0].figure.suptitle(f"The {len(predictions)} least certain of {total} images")
        for axis, (file, label, probability) in zip(
            axes, sorted(predictions, key=lambda p: (p.label, p.probability)), strict=True
        ):
            assert file is not None
            axis.imshow(read_image(file, ImageShape(160, 3), predictor.levels))
            # Numbered, since the font draws some scripts as identical boxes.
            name = f"{predictor.classes.index(label) + 1}. {text.printable(label)}"
            axis.set(
                title=f"{textwrap.fill(name, 18, max_lines=2)}\n{probability:.0%}",
                xticks=[],
                yticks=[],
            )
            axis.set_xlabel(text.printable(str(file))[-26:], fontsize=6)


def predict(
    inputs: Sequence[Path],
    support: Sequence[Path],
    weights: str | None,
    output: Path | None,
    sheet: Path | None,
    class_depth: int = 0,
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
    if output:
        check_csv(output)
        if output.exists() and any(path.exists() and output.samefile(path) for path in support):
            raise UserError(f"{output} is a --support, which must not be replaced; choose another --output")
    if sheet:
        _check_sheet(sheet)
    with examples_of(support, class_depth) as found:
        examples, given = apart(found, images)
        classes = by_class(examples)
        predictor = learn(classes, run, weights=weights)
    counts = (f"{text.printable(name)} ({len(examples)})" for name, examples in classes.items())
    log.info(
        "adapted %s to %d classes: %s", run or weights or DEFAULT_WEIGHTS, len(classes), some(counts, 20)
    )
    doubtful: list[tuple[float, int, Prediction]] = []
    count = faults = known = 0

    def note_fault(message: str) -> None:
        nonlocal faults
        faults += 1
        log.error("cannot read %s", text.printable(message))

    with csv_writer(output) if output else table_writer(predictor.classes) as write:
        predictions = tqdm(
            predictor.classify(images, note_fault),
            unit="image",
            leave=False,
            disable=None if output else True,
        )
        for prediction in predictions:
            if prediction.path in given:
                known += 1
                write(Prediction(prediction.path, given[prediction.path], math.nan))
                continue
            count += 1
            write(prediction)
            keep = heapq.heappush if len(doubtful) < SHEET_IMAGES else heapq.heappushpop
            keep(doubtful, (-prediction.probability, count, prediction))
        if not count:  # Raised here, so that an earlier CSV is kept.
            raise UserError(
                "every image to classify is an example in --support"
                if known
                else "none of the images could be read"
            )
    if known:
        log.warning(
            "%d of the images are examples in --support: they keep their labels, with no probability", known
        )
    if output:
        log.info("wrote %d predictions to %s", count, output)
    if sheet and doubtful:
        _draw_sheet(sheet, [prediction for _, _, prediction in doubtful], count, predictor)
    if faults:
        raise UserError(
            f"{faults} image(s) could not be read, and are named above; the other {count} were classified"
        )
