"""From what a source holds to named classes in splits."""

import collections
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import resources
from typing import NamedTuple

from lapid_jax.data import formats
from lapid_jax.data.archives import File, Spool, archive_stem
from lapid_jax.data.formats import Group
from lapid_jax.data.images import Picture
from lapid_jax.data.layout import Example
from lapid_jax.data.tree import Tree, is_content
from lapid_jax.errors import UserError, some

SPLITS = ("train", "val", "test")
Classes = dict[str, list[Picture]]
Splits = dict[str, Classes]
_MINI_CLASS_SIZE = 600


class Found(NamedTuple):
    """A source's pictures, before they are decoded."""

    splits: Splits
    notes: Sequence[str] = ()
    """Said whenever the source is used."""
    is_benchmark: bool = False
    filed: Mapping[str, str] = {}
    """Each class's split as the user gave it, before any was drawn."""
    other_images: bool = False
    """Whether it is a mini-ImageNet of other images than the published one."""
    watched: Sequence[str] = ()
    """Files outside its fingerprint, whose change must rebuild the cache too."""


class Division(NamedTuple):
    """How classes that come without splits are given some."""

    seed: int = 0
    ways: int = 5
    """The fewest classes that it leaves in a split."""


@functools.cache
def benchmarks() -> dict[str, dict[str, list[str]]]:
    """Each benchmark's class names by split."""
    return json.loads(resources.files(__package__).joinpath("class_splits.json").read_text())


def wanted_by(benchmark: str) -> Callable[[str], bool]:
    """A test of names that passes over the folders and archives of ImageNet's other classes."""
    labels = {label for split in benchmarks()[benchmark].values() for label in split}

    def wanted(name: str) -> bool:
        stem = archive_stem(name) or name
        return is_content(name) and (stem in labels or not re.fullmatch(r"n\d{8}", stem))

    return wanted


def _plain(label: str) -> str:
    """tensorflow-datasets drops the numbers and capitals of CUB's class names."""
    return re.sub(r"^\d+\.", "", label).lower()


def _by_name(groups: Iterable[Group]) -> dict[str, list[Group]]:
    """A class is named by a group's last folder, or by its last two."""
    found = collections.defaultdict(list)
    for group in groups:
        if "segmentations" not in group.place:  # CUB's masks sit in folders named like its classes.
            for length in range(1, min(len(group.place), 2) + 1):
                found[_plain("/".join(group.place[-length:]))].append(group)
    return found


def benchmark_classes(name: str, tree: Tree, spool: Spool) -> Found:
    """A benchmark's classes, from the first form of data in the tree that holds them all.

    Forms are never mixed: two differently resized copies of one photo could land on both sides of an episode.
    """
    wanted = benchmarks()[name]
    fewest_missing = labels = [label for split in wanted.values() for label in split]
    # Archives are opened only if the loose files fall short, since people keep both.
    while True:
        for reader in formats.readers(name):
            try:
                groups = list(reader(tree, spool))
            except UserError:
                if tree.archives():  # A list's images may be in one.
                    break
                raise
            if any(group.numbered for group in groups):
                return Found(_numbered(name, groups, tree), is_benchmark=True)
            found = _by_name(groups)
            if not (missing := [label for label in labels if _plain(label) not in found]):
                return _named(name, {label: found[_plain(label)] for label in labels})
            fewest_missing = min(fewest_missing, missing, key=len)
        if not tree.archives():
            raise UserError(
                f"{tree.root} lacks {len(fewest_missing)} class(es) of {name}: {some(fewest_missing)}"
            )
        tree.open_archives(spool)


def _named(name: str, groups: dict[str, list[Group]]) -> Found:
    classes = {label: [x for group in parts for x in group.pictures] for label, parts in groups.items()}
    other_images = name == "mini_imagenet" and not all(
        group.ravis for parts in groups.values() for group in parts
    )
    if name == "mini_imagenet":
        classes = {label: _trimmed(pictures) for label, pictures in classes.items()}
    notes = [
        "these are not known to be the images that Ravi and Larochelle chose; put their three lists beside them"
    ]
    splits = {split: {label: classes[label] for label in benchmarks()[name][split]} for split in SPLITS}
    return Found(splits, notes if other_images else (), is_benchmark=True, other_images=other_images)


def _trimmed(pictures: list[Picture]) -> list[Picture]:
    """mini-ImageNet has 600 images a class, where ImageNet's own folders have about 1,300."""
    by_name = {picture.name: picture for picture in pictures if isinstance(picture, File)}
    if len(by_name) <= _MINI_CLASS_SIZE:
        return pictures
    # In reverse order, so that the training set's `n0…` files come before the validation set's `ILSVRC…`.
    return [by_name[file] for file in sorted(by_name, reverse=True)[:_MINI_CLASS_SIZE]]


def _numbered(name: str, groups: list[Group], tree: Tree) -> Splits:
    splits: Splits = {split: {} for split in SPLITS}
    for group in sorted(groups, key=lambda group: group.place):
        split, label = group.place
        splits[split].setdefault(label, []).extend(group.pictures)
    for split, labels in benchmarks()[name].items():
        if len(splits[split]) != len(labels):
            raise UserError(
                f"{tree.root} holds {len(splits[split])} {split} classes, and {name} has {len(labels)}"
            )
    return splits


def by_class(examples: Iterable[Example]) -> Classes:
    """The pictures of each class, in the order of their names."""
    classes = collections.defaultdict(list)
    for example in examples:
        classes[example.label].append(example.picture)
    return dict(sorted(classes.items()))


def _filed_splits(examples: Sequence[Example], notes: list[str]) -> dict[str, str]:
    """Each class's split as the user filed it. Splits of images, which share their classes, count as none."""
    filed = collections.defaultdict(set)
    for example in examples:
        filed[example.label].add(example.split or "train")
    shared = sorted(label for label, splits in filed.items() if len(splits) > 1)
    if not shared:
        return {label: min(splits) for label, splits in filed.items()}
    only_held_out = [label for label, splits in filed.items() if "train" not in splits]
    has_training = len(only_held_out) < len(filed)
    # A rare class may have no image to spare for the test split.
    if (has_training and only_held_out) or 2 * len(shared) <= len(filed):
        raise UserError(
            f"the class(es) {some(shared)} stand in several splits, which otherwise hold different classes; "
            "keep each class in one"
        )
    notes.append("the splits share their classes, so they are merged, and the classes are split afresh")
    return dict.fromkeys(filed, "train")


def divided(examples: Sequence[Example], division: Division, notes: Sequence[str] = ()) -> Found:
    """The user's splits where they separate classes. The rest is drawn, a fifth to each if they suffice."""
    classes, notes = by_class(examples), list(notes)
    filed = _filed_splits(examples, notes)
    split_of = dict(filed)
    # Ranking by a hash of the name keeps most classes in their split when others are added.
    pool = sorted(
        (name for name in classes if split_of[name] == "train"),
        key=lambda name: hashlib.sha256(ascii((division.seed, name)).encode()).digest(),
    )
    share = max(division.ways, len(classes) // 5)
    for split in ("test", "val"):
        if split not in split_of.values() and len(pool) >= share + division.ways:
            split_of |= dict.fromkeys(pool[:share], split)
            pool = pool[share:]
    splits = {split: {name: classes[name] for name in classes if split_of[name] == split} for split in SPLITS}
    return Found(splits, notes, filed=filed)
