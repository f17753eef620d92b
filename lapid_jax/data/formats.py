"""The forms in which data sets are held. Each reader finds its own files in a tree and yields groups."""

import collections
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lapid_jax.data import lists
from lapid_jax.data.archives import File, Parts, Spool
from lapid_jax.data.hdf5 import read_torchmeta
from lapid_jax.data.images import Picture, is_image
from lapid_jax.data.pickles import load_pickle
from lapid_jax.data.tfds import read_prepared
from lapid_jax.data.tree import Tree
from lapid_jax.errors import UserError

_RAVI_NAME = re.compile(r"(n\d{8})(\d{8})\.\w+")
"""A class, and the place of a photo among its ImageNet files, as Ravi and Larochelle named them."""
_IMAGENET_NAME = re.compile(r"(n\d{8})_(\d+)\.JPEG", re.IGNORECASE)
_SPLIT = "(train|val|validation|test)"


class Group(NamedTuple):
    """Pictures of one class from one place."""

    place: Parts
    """Its folder, or else its split and label."""
    pictures: list[Picture]
    numbered: bool = False
    """The file gives only a number, so the class is known by its split alone."""
    ravis: bool = True
    """Whether a mini-ImageNet in this form has the images that Ravi and Larochelle chose."""


class _Found(NamedTuple):
    """A file whose name a reader knows."""

    tree: Tree
    parts: Parts
    split: str
    spool: Spool

    @property
    def file(self) -> File:
        return self.tree.files[self.parts]

    def companion(self, name: str) -> File:
        if not (file := self.tree.beside(self.parts, name)):
            raise UserError(f"{self.file} needs {name} beside it; give the folder that holds both")
        return file


Reader = Callable[[Tree, Spool], Iterator[Group]]


def _grouped(
    split: str, labels: Iterable[object], pictures: Iterable[Picture], numbered: bool = False
) -> list[Group]:
    groups = collections.defaultdict(list)
    for label, picture in zip(labels, pictures, strict=True):
        groups[f"{split}-{label}" if numbered else str(label)].append(picture)
    return [Group((split, label), members, numbered) for label, members in groups.items()]


def _each_file(pattern: str, read: Callable[[_Found], list[Group]]) -> Reader:
    """A reader that calls `read` on each file whose name matches. The pattern's last group is the split."""
    matcher = re.compile(pattern, re.IGNORECASE)

    def reader(tree: Tree, spool: Spool) -> Iterator[Group]:
        for parts, file in tree.files.items():
            if match := matcher.fullmatch(parts[-1]):
                split = match[match.lastindex].lower().replace("validation", "val") if match.lastindex else ""
                try:
                    yield from read(_Found(tree, parts, split, spool))
                except UserError:
                    raise
                except (KeyError, ValueError, IndexError, TypeError, OSError, zipfile.BadZipFile) as error:
                    raise UserError(
                        f"{file} is damaged, or is not laid out as its name says: {error!r}"
                    ) from error

    return reader


def _image_folders(tree: Tree, spool: Spool) -> Iterator[Group]:
    groups: dict[Parts, list[File]] = collections.defaultdict(list)
    for parts, file in tree.files.items():
        if is_image(file):
            groups[parts[:-1]].append(file)
    for place, files in groups.items():
        yield Group(place, [*files], ravis=all(_RAVI_NAME.fullmatch(file.name) for file in files))


def _by_ravis_names(tree: Tree) -> dict[Parts, File]:
    """ImageNet's photos, each under the name that Ravi and Larochelle's lists would give it."""
    numbered: dict[str, dict[int, File]] = collections.defaultdict(dict)
    for parts, file in tree.files.items():
        if match := _IMAGENET_NAME.fullmatch(parts[-1]):
            numbered[match[1]][int(match[2])] = file
    return {
        (f"{label}{place:08}.jpg",): files[number]
        for label, files in numbered.items()
        for place, number in enumerate(sorted(files), 1)
    }


def _split_list(found: _Found) -> list[Group]:
    if not (listed := lists.read_list(found.file)):
        raise lists.needs_header(found.file)
    if listed.unlabelled:
        raise UserError(f"{found.file} has {listed.unlabelled} row(s) with no label")
    ravis, files = all(_RAVI_NAME.fullmatch(row.name) for row in listed.rows), found.tree.files
    if ravis and not any(_RAVI_NAME.fullmatch(parts[-1]) for parts in files):
        files = _by_ravis_names(found.tree)
    pictures = lists.by_ending(files, listed, found.parts[:-1])
    groups = _grouped(found.split, [row.label for row in listed.rows], pictures)
    return [group._replace(ravis=ravis) for group in groups]


def _mini_cache(found: _Found) -> list[Group]:
    content = load_pickle(found.file)
    images = content["image_data"]
    return [
        Group((found.split, name), [images[i] for i in rows]) for name, rows in content["class_dict"].items()
    ]


def _labelled_pickle(found: _Found) -> list[Group]:
    content = load_pickle(found.file)
    names = {number: name for name, number in content.get("catname2label", {}).items()}
    labels = [names[number] if names else number for number in content["labels"]]
    return _grouped(found.split, labels, content["data"], numbered=not names)


def _mapped(found: _Found, name: str) -> np.ndarray:
    # Unpacked and mapped, because tiered-ImageNet's training array is larger than many machines' memory.
    with found.file.open("rb") as file, zipfile.ZipFile(file) as zipped:
        found.spool.take(zipped.getinfo(f"{name}.npy").file_size, str(found.file))
        unpacked = zipped.extract(f"{name}.npy", found.spool.scratch / f"{abs(hash(found.parts))}")
    return np.asarray(np.load(unpacked, mmap_mode="r"))


def _few_shot_npz(found: _Found) -> list[Group]:
    return _grouped(
        found.split, _mapped(found, "targets").tolist(), _mapped(found, "features"), numbered=True
    )


def _tiered(found: _Found, pictures: Iterable[Picture]) -> list[Group]:
    content = load_pickle(found.companion(f"{found.parts[-1].partition('_')[0]}_labels.pkl"))
    labels = content["label_specific"] if "label_specific" in content else content["labels"]
    return _grouped(found.split, labels, pictures, numbered=True)


def _tiered_npz(found: _Found) -> list[Group]:
    return _tiered(found, _mapped(found, "images")[..., ::-1])  # OpenCV's order is BGR.


def _tiered_pngs(found: _Found) -> list[Group]:
    return _tiered(found, [encoded.ravel().data for encoded in load_pickle(found.file)])


def _cifar_rows(split: str, names: Sequence[str], labels: Iterable[int], rows: np.ndarray) -> list[Group]:
    return _grouped(
        split, [names[label] for label in labels], rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    )


def _cifar_binary(found: _Found) -> list[Group]:
    if not (names := found.tree.beside(found.parts, "fine_label_names.txt")):
        return []
    rows = np.frombuffer(found.file.read_bytes(), np.uint8).reshape(-1, 2 + 3072)
    return _cifar_rows(found.split, names.read_bytes().decode().split(), rows[:, 1], rows[:, 2:])


def _cifar_python(found: _Found) -> list[Group]:
    if not (meta := found.tree.beside(found.parts, "meta")):
        return []
    content = load_pickle(found.file)
    return _cifar_rows(
        found.split, load_pickle(meta)["fine_label_names"], content["fine_labels"], content["data"]
    )


def _tfds(found: _Found) -> list[Group]:
    folder = {parts[-1]: file for parts, file in found.tree.files.items() if parts[:-1] == found.parts[:-1]}
    groups = read_prepared(folder, found.spool, found.tree.wanted)
    return [Group(place, [*pictures], ravis=False) for place, pictures in groups.items()]


def _torchmeta(found: _Found, numbered: bool = False) -> list[Group]:
    classes = read_torchmeta(found.spool.on_disk(found.file)).items()
    if numbered:  # Torchmeta names tiered-ImageNet's classes in words, which our lists do not have.
        return [
            Group((found.split, f"{found.split}-{name}"), pictures, numbered) for name, pictures in classes
        ]
    return [Group((found.split, *name.split("/")), pictures) for name, pictures in classes]


OF_ANY_DATA = [
    _each_file(r"dataset_info\.json", _tfds),
    _each_file(r"(train|test)\.bin", _cifar_binary),
    _each_file(r"(train|test)", _cifar_python),
    _each_file(rf"mini-imagenet-cache-{_SPLIT}\.pkl", _mini_cache),
]
"""The readers of files that name their classes."""
_FEW_SHOT_NPZ = _each_file(rf"few-shot-{_SPLIT}\.npz", _few_shot_npz)
_TORCHMETA = _each_file(rf"(?:{_SPLIT}_)?data\.hdf5", _torchmeta)
# Files that only number their classes serve just their own benchmark.
_OF_BENCHMARK = {
    "cifar_fs": [_each_file(rf"CIFAR[_-]FS_{_SPLIT}\.pickle", _labelled_pickle)],
    "fc100": [_each_file(rf"FC100_{_SPLIT}\.pickle", _labelled_pickle), _FEW_SHOT_NPZ],
    "mini_imagenet": [
        # `train_phase_val` and `train_phase_test` hold extra images of the training classes.
        _each_file(
            r"miniImageNet_category_split_(?:(train)_phase_train|(val|test))\.pickle", _labelled_pickle
        ),
        _FEW_SHOT_NPZ,
    ],
    "tiered_imagenet": [
        _each_file(rf"{_SPLIT}_images_png\.pkl", _tiered_pngs),
        _each_file(rf"{_SPLIT}_images\.npz", _tiered_npz),
        _each_file(rf"{_SPLIT}_data\.hdf5", lambda found: _torchmeta(found, numbered=True)),
    ],
}


def readers(name: str) -> list[Reader]:
    """The readers for a benchmark, best first."""
    split_lists = _each_file(rf"{_SPLIT}\.csv", _split_list)
    return [split_lists, *OF_ANY_DATA, *_OF_BENCHMARK.get(name, ()), _TORCHMETA, _image_folders]
