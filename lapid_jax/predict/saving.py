"""A classifier as one safetensors file: the run that it came from, what it made of its examples, and no code."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import jax
import safetensors.numpy

from lapid_jax.data.levels import Levels
from lapid_jax.errors import UserError
from lapid_jax.files import header_of, local, write_whole
from lapid_jax.models.pretrained import Pretrained
from lapid_jax.predict.assessment import Assessment, Confusion
from lapid_jax.predict.fitting import Learned
from lapid_jax.predict.models import model_of
from lapid_jax.training.trained import packed, unpacked
from lapid_jax.weights import filled, named_arrays

CLASSIFIER_FORMAT = 1
_METADATA_KEY, _PREFIX = "lapid_jax_classifier", "classifier/"


class Saved(NamedTuple):
    """What the file gives back."""

    classes: list[str]
    levels: Levels
    assessment: Assessment | None
    learned: Learned


def _digest(pretrained: Pretrained) -> str:
    digest = hashlib.sha256()
    for _, array in sorted(named_arrays(pretrained.weights).items()):
        digest.update(array.data)
    return digest.hexdigest()


def is_saved(path: Path) -> bool:
    """Whether it is such a file."""
    return header_of(path, _METADATA_KEY) is not None


def check_target(path: Path) -> None:
    """Refuses to replace any file, since the examples of a saved classifier may be gone."""
    if local(path).suffix != ".safetensors":
        raise UserError(f"a classifier is saved under a name that ends in .safetensors, got {path}")
    if path.exists():
        raise UserError(f"{path} exists already; choose another name, or remove it")


def save(path: Path, saved: Saved) -> None:
    """It names pretrained weights, and holds none of them. It names no example."""
    check_target(path)
    model, assessment = saved.learned.model, saved.assessment
    run, arrays = packed(model.trained)
    header = {
        "format_version": CLASSIFIER_FORMAT,
        "run": run,
        "classes": saved.classes,
        "levels": list(saved.levels.items()),
        "factor": saved.learned.factor,
        "assessment": assessment and assessment._replace(suspects=[])._asdict(),
        "pretrained": model.pretrained
        and {
            "name": model.pretrained.name,
            "revision": model.pretrained.revision,
            "digest": _digest(model.pretrained),
        },
    }
    arrays |= named_arrays(jax.device_get(saved.learned.arrays), _PREFIX)
    write_whole(path, safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(header)}))


def load(path: Path, weights: str | None) -> Saved:
    """`weights` says where its pretrained weights are, if not on Hugging Face."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not (header := header_of(path, _METADATA_KEY)):
        raise UserError(f"{path} is not a whole classifier from `lapid predict --save`")
    if header["format_version"] != CLASSIFIER_FORMAT:
        raise UserError(
            f"{path} has classifier format {header['format_version']}, and this release reads {CLASSIFIER_FORMAT}"
        )
    arrays, named, revision = safetensors.numpy.load_file(path), header["pretrained"], None
    if named and not weights:
        if named["revision"].startswith("sha256:"):
            raise UserError(
                f"{path} was made with the folder of weights {named['name']}; give it as --weights"
            )
        weights, revision = named["name"], named["revision"]
    model = model_of(unpacked(header["run"], arrays, path), len(header["classes"]), weights, revision)
    if model.pretrained and _digest(model.pretrained) != named["digest"]:
        raise UserError(f"{path} was made with {named['name']}, and {weights} holds other weights")
    learned = Learned(model, jax.device_put(filled(model.outline(), arrays, _PREFIX)), header["factor"])
    if found := header["assessment"]:
        confusions = [Confusion(*pair) for pair in found["confusions"]]
        found = Assessment(**found | {"interval": tuple(found["interval"]), "confusions": confusions})
    return Saved(header["classes"], {kind: tuple(span) for kind, span in header["levels"]}, found, learned)
