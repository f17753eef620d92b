"""The forms in which data sets are held. Each reader finds its own files in a tree and yields groups."""

import collections
import logging
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lapid_jax.data.images import SUFFIXES, Picture, is_image
from lapid_jax.data.pickles import load_pickle
from lapid_jax.data.split_csv import read_split_csv
from lapid_jax.data.tfds import read_prepared
from lapid_jax.data.tree import Parts, Tree
from lapid_jax.errors import UserError

SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_SPLIT = "(train|val|validation|test)"

log = logging.getLogger(__name__)


class Group(NamedTuple):
    """Pictures of one class from one place."""

    place: Parts
    """Its folder, or else its split and label."""
    pictures: list[Picture]
    numbered: bool = False
    """The file gives only a number, so the class is known by its split alone."""


def _grouped(
    split: str, labels: Iterable[Any], pictures: Iterable[Picture], numbered: bool = False
) -> list[Group]:
    groups = collections.defaultdict(list)
    for label, picture in zip(labels, pictures, strict=True):
        groups[f"{SPLIT_NAMES[split]}-{label}" if numbered else str(label)].append(picture)
    return [Group((SPLIT_NAMES[split], label), members, numbered) for label, members in groups.items()]


def _each_file(
    pattern: str, read: Callable[[Path, str, Path], list[Group]]
) -> Callable[[Tree, Path], Iterator[Group]]:
    """A reader that calls `read(path, split, scratch)` on each file whose name matches."""

    def reader(tree: Tree, scratch: Path) -> Iterator[Group]:
        matcher = re.compile(pattern, re.IGNORECASE)
        for parts, path in tree.files:
            if match := matcher.fullmatch(parts[-1]):
                try:
                    yield from read(path, match[match.lastindex].lower() if match.lastindex else "", scratch)
                except UserError:
                    raise
                except (KeyError, ValueError, IndexError, TypeError, zipfile.BadZipFile) as error:
                    raise UserError(
                        f"{path} is damaged, or is not laid out as its name says: {error!r}"
                    ) from error

    return reader


def image_folders(tree: Tree, scratch: Path) -> Iterator[Group]:
    """Image files, grouped by the folder that they are in."""
    groups: dict[Parts, list[Picture]] = collections.defaultdict(list)
    for parts, path in tree.files:
        if is_image(path):
            groups[parts[:-1]].append(path)
    return (Group(place, pictures) for place, pictures in groups.items())


def split_csvs(tree: Tree, scratch: Path) -> Iterator[Group]:
    """Images listed in `train.csv`, `val.csv` and `test.csv`."""
    by_ending: dict[Parts, dict[Parts, Path]] = collections.defaultdict(dict)
    if any(parts[-1].lower().endswith(".csv") for parts, _ in tree.files):
        for parts, path in tree.files:
            for start in range(len(parts)):
                by_ending[parts[start:]].setdefault(parts, path)
    unlisted = {path for _, path in tree.files if path.suffix.lower() in SUFFIXES}

    def read(table: Path, split: str, scratch: Path) -> list[Group]:
        rows = read_split_csv(table)
        paths: list[Path] = []
        for line, name, label in rows:
            wanted = tuple(name.removeprefix("./").split("/"))
            found = by_ending.get((label, *wanted)) or by_ending.get(wanted, {})
            if len(found) != 1:
                raise UserError(
                    f"{table}, line {line}: {name} is missing from {tree.root}, or is there twice"
                )
            paths += found.values()
        unlisted.difference_update(paths)
        return _grouped(split, [label for _, _, label in rows], paths)

    groups = list(_each_file(rf"{_SPLIT}\.csv", read)(tree, scratch))
    if groups and unlisted:
        log.warning(
            "%d image(s) are in no CSV list, and are not used, such as %s", len(unlisted), min(unlisted).name
        )
    return iter(groups)


def _mini_cache(path: Path, split: str, scratch: Path) -> list[Group]:
    content = load_pickle(path)
    images = content["image_data"]
    return [
        Group((SPLIT_NAMES[split], name), [images[i] for i in rows])
        for name, rows in content["class_dict"].items()
    ]


def _labelled_pickle(path: Path, split: str, scratch: Path) -> list[Group]:
    content = load_pickle(path)
    names = {number: name for name, number in content.get("catname2label", {}).items()}
    labels = [names[number] if names else number for number in content["labels"]]
    return _grouped(split, labels, content["data"], numbered=not names)


def _mapped(archive: Path, name: str, scratch: Path) -> np.ndarray:
    # Unpacked and mapped, because tiered-ImageNet's training array is larger than many machines' memory.
    with zipfile.ZipFile(archive) as zipped:
        unpacked = zipped.extract(f"{name}.npy", scratch / f"{abs(hash(archive))}")
    return np.asarray(np.load(unpacked, mmap_mode="r"))


def _few_shot_npz(path: Path, split: str, scratch: Path) -> list[Group]:
    return _grouped(
        split, _mapped(path, "targets", scratch).tolist(), _mapped(path, "features", scratch), True
    )


def _tiered_npz(path: Path, split: str, scratch: Path) -> list[Group]:
    content = load_pickle(path.with_name(re.sub(r"images\.npz$", "labels.pkl", path.name)))
    labels = content["label_specific"] if "label_specific" in content else content["labels"]
    return _grouped(split, labels, _mapped(path, "images", scratch)[..., ::-1], numbered=True)


def _cifar_rows(split: str, names: Sequence[str], labels: Iterable[int], rows: np.ndarray) -> list[Group]:
    return _grouped(
        split, [names[label] for label in labels], rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    )


def _cifar_binary(path: Path, split: str, scratch: Path) -> list[Group]:
    if not (names := path.with_name("fine_label_names.txt")).exists():
        return []
    rows = np.fromfile(path, np.uint8).reshape(-1, 2 + 3072)
    return _cifar_rows(split, names.read_text().split(), rows[:, 1], rows[:, 2:])


def _cifar_python(path: Path, split: str, scratch: Path) -> list[Group]:
    if not (meta := path.with_name("meta")).exists():
        return []
    content = load_pickle(path)
    names = [
        name.decode() if isinstance(name, bytes) else name for name in load_pickle(meta)["fine_label_names"]
    ]
    return _cifar_rows(split, names, content["fine_labels"], content["data"])


def _tfds(path: Path, split: str, scratch: Path) -> list[Group]:
    return [Group(place, list(pictures)) for place, pictures in read_prepared(path.parent, scratch).items()]


Reader = Callable[[Tree, Path], Iterator[Group]]
_PICKLES = {
    "cifar_fs": rf"CIFAR[_-]FS_{_SPLIT}\.pickle",
    "fc100": rf"FC100_{_SPLIT}\.pickle",
    # `train_phase_val` and `train_phase_test` hold extra images of the training classes.
    "mini_imagenet": r"miniImageNet_category_split_(?:(train)_phase_train|(val|test))\.pickle",
}


def readers(name: str) -> list[Reader]:
    """The readers for a data set, best first. Files that only number their classes serve just their own."""
    found = [
        split_csvs,
        _each_file(r"dataset_info\.json", _tfds),
        _each_file(r"(train|test)\.bin", _cifar_binary),
        _each_file(r"(train|test)", _cifar_python),
        _each_file(rf"mini-imagenet-cache-{_SPLIT}\.pkl", _mini_cache),
    ]
    if name in _PICKLES:
        found.append(_each_file(_PICKLES[name], _labelled_pickle))
    if name in ("mini_imagenet", "fc100"):
        found.append(_each_file(rf"few-shot-{_SPLIT}\.npz", _few_shot_npz))
    if name == "tiered_imagenet":
        found.append(_each_file(rf"{_SPLIT}_images\.npz", _tiered_npz))
    return [*found, image_folders]
