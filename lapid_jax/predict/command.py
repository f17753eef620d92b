"""`lapid predict`: a table or a CSV, and a contact sheet."""

import heapq
import logging
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

from lapid_jax import run_folder, text
from lapid_jax.bucket import in_bucket
from lapid_jax.data.archives import archive_stem
from lapid_jax.data.classes import by_class
from lapid_jax.data.images import ImageShape, read_image
from lapid_jax.errors import UserError, some
from lapid_jax.files import local
from lapid_jax.models.pretrained import WEIGHTS_FILE
from lapid_jax.predict import saving
from lapid_jax.predict.assessment import Assessment
from lapid_jax.predict.models import DEFAULT_WEIGHTS
from lapid_jax.predict.output import NO_CLASS, check_csv, csv_writer, table_writer
from lapid_jax.predict.predictor import Details, Predictor, learn, load
from lapid_jax.predict.support import apart, examples_of

SHEET_IMAGES = 96
_NAMED = 10

log = logging.getLogger(__name__)


def _is_run(path: Path) -> bool:
    return (
        bool(in_bucket(path))
        or path.suffix == ".safetensors"
        or any((path / n).exists() for n in (run_folder.CHECKPOINTS, run_folder.METRICS))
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


def _draw_sheet(path: Path, predictions: list[Details], total: int, predictor: Predictor) -> None:
    from lapid_jax.report.drawing import panels

    with panels(path, len(predictions), 8, (1.6, 2.2)) as axes:
        if total > len(predictions):
            axes[0].figure.suptitle(f"The {len(predictions)} least certain of {total} images")
        for axis, (file, label, probability, *_) in zip(
            axes, sorted(predictions, key=lambda p: (p.label, p.probability)), strict=True
        ):
            assert file is not None
            axis.imshow(read_image(file, ImageShape(160, 3), predictor.levels))
            # Numbered, since the font draws some scripts as identical boxes.
            name = f"{predictor.classes.index(label) + 1}. {text.printable(label)}" if label else NO_CLASS
            axis.set(
                title=f"{textwrap.fill(name, 18, max_lines=2)}\n{probability:.0%}",
                xticks=[],
                yticks=[],
            )
            axis.set_xlabel(text.printable(str(file))[-26:], fontsize=6)


class Options(NamedTuple):
    """What the command takes beside its images."""

    support: Sequence[Path] = ()
    class_depth: int = 0
    weights: str | None = None
    none_below: float = -math.inf
    output: Path | None = None
    sheet: Path | None = None
    save: Path | None = None


def _check_files(images: Sequence[Path], options: Options) -> None:
    """Refuses before any work is done."""
    if not images and (options.output or options.sheet or not options.save):
        raise UserError("name at least one image or folder to classify")
    if math.isnan(options.none_below):
        raise UserError("--none-below must be a number")
    for path in images:
        if archive_stem(path.name) and path.is_file():
            raise UserError(f"unpack {path} first: only --support may be an archive")
    if output := options.output:
        check_csv(output)
        if output.exists() and any(path.exists() and output.samefile(path) for path in options.support):
            raise UserError(f"{output} is a --support, which must not be replaced; choose another --output")
    if options.sheet:
        _check_sheet(options.sheet)
    if options.save:
        saving.check_target(options.save)


def _predictor(
    run: Path | None, images: Sequence[Path], options: Options
) -> tuple[Predictor, dict[Path, str]]:
    """It, and the label of each image that is one of its examples."""
    if run and saving.is_saved(run):
        if options.support:
            raise UserError(f"{run} is a saved classifier, and takes no --support; leave one of them out")
        return load(run, weights=options.weights), {}
    if not options.support:
        raise UserError("give examples with --support, or first a classifier from --save")
    with examples_of(options.support, options.class_depth) as found:
        examples, given = apart(found, images)
        classes = by_class(examples)
        predictor = learn(classes, run, weights=options.weights)
    counts = (f"{text.printable(name)} ({len(examples)})" for name, examples in classes.items())
    model = run or options.weights or DEFAULT_WEIGHTS
    log.info("adapted %s to %d classes: %s", model, len(classes), some(counts, 20))
    return predictor, given


def _tell(assessment: Assessment | None) -> None:
    if not assessment:
        log.info("the accuracy to expect is unknown: at least half of the classes need two examples")
        return
    accuracy, (low, high), examples, classes, confusions, suspects, low_match = assessment
    lines = [
        f"expect about {accuracy:.0%} right ({low:.0%} to {high:.0%}), from testing on {examples} examples "
        f"of {classes} classes. Nearly all had a match above {low_match:.2f}, so --none-below should be under that"
    ]
    if confusions:
        pairs = (
            f"{first} and {second} ({mistakes} of {count})" for first, second, mistakes, count in confusions
        )
        lines.append(f"it confuses {some(pairs, _NAMED)}")
    lines += [
        f"{example} may be mislabelled: it is given as {label}, and looks like {likelier} ({probability:.0%})"
        for example, label, likelier, probability in suspects[:_NAMED]
    ]
    if len(suspects) > _NAMED:
        lines.append(f"{len(suspects) - _NAMED} more examples may be mislabelled")
    for line in lines:
        log.info("%s", text.printable(line))


def predict(inputs: Sequence[Path], options: Options) -> None:
    """Classifies `inputs`, the first of which may be the model. Unreadable images are named, and fail it at the end."""
    if missing := [path for path in inputs if not (path.exists() or (path is inputs[0] and in_bucket(path)))]:
        raise UserError(f"{some(missing)} does not exist")
    run, images = (inputs[0], inputs[1:]) if inputs and _is_run(inputs[0]) else (None, inputs)
    if inputs and run is None and options.weights is None and (inputs[0] / WEIGHTS_FILE).exists():
        options, images = options._replace(weights=str(inputs[0])), inputs[1:]
    _check_files(images, options)
    predictor, given = _predictor(run, images, options)
    _tell(predictor.assessment)
    if options.save:
        predictor.save(options.save)
        log.info("saved the classifier as %s", options.save)
    if images:
        _classify(predictor, images, given, options)


def _classify(predictor: Predictor, images: Sequence[Path], given: dict[Path, str], options: Options) -> None:
    output, sheet = options.output, options.sheet
    doubtful: list[tuple[float, int, Details]] = []
    count = faults = known = refused = 0

    def note_fault(message: str) -> None:
        nonlocal faults
        faults += 1
        log.error("cannot read %s", text.printable(message))

    may_refuse = options.none_below > -math.inf
    with csv_writer(output) if output else table_writer(predictor.classes, may_refuse) as write:
        predictions = tqdm(
            predictor.details(images, note_fault),
            unit="image",
            leave=False,
            disable=None if output else True,
        )
        for prediction in predictions:
            if prediction.path in given:
                known += 1
                write(Details(prediction.path, given[prediction.path], math.nan, "", math.nan, math.nan))
                continue
            count += 1
            if prediction.match < options.none_below:
                refused += 1
                # The likeliest class stays in view, as the runner-up.
                path, label, probability, _, _, match = prediction
                prediction = Details(path, "", 0.0, label, probability, match)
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
    if may_refuse:
        log.info("%d of %d images have a match below %g, and so no label", refused, count, options.none_below)
    if output:
        log.info("wrote %d predictions to %s", count, output)
    if sheet and doubtful:
        _draw_sheet(sheet, [prediction for _, _, prediction in doubtful], count, predictor)
        log.info("drew the least certain in %s", sheet)
    if faults:
        raise UserError(
            f"{faults} image(s) could not be read, and are named above; the other {count} were classified"
        )
