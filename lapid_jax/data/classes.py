"""From the groups that a source holds to named classes, and from those to splits."""

import collections
import functools
import hashlib
import json
import logging
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from lapid_jax.data import formats
from lapid_jax.data.formats import SPLIT_NAMES, Group
from lapid_jax.data.images import SUFFIXES, Picture, is_image
from lapid_jax.data.tree import Parts, Tree, walk
from lapid_jax.errors import UserError, some

SPLITS = ("train", "val", "test")
Classes = dict[str, list[Picture]]
Splits = dict[str, Classes]
_MINI_CLASS_SIZE = 600

log = logging.getLogger(__name__)


@functools.cache
def benchmarks() -> dict[str, dict[str, list[str]]]:
    """Each benchmark's class names by split."""
    return json.loads(resources.files(__package__).joinpath("class_splits.json").read_text())


def benchmark_classes(name: str, tree: Tree, scratch: Path) -> Splits:
    """A benchmark's classes, from the first form of data in the tree that holds them all.

    Forms are never mixed: two differently resized copies of one photo could land on both sides of an episode.
    """
    wanted = benchmarks()[name]
    fewest_missing = [label for labels in wanted.values() for label in labels]
    # Archives are opened only if the loose files fall short, since people keep both.
    for unpacking in (False, True):
        if unpacking and not tree.unpack(scratch):
            break
        for reader in formats.readers(name):
            groups = list(reader(tree, scratch))
            if any(group.numbered for group in groups):
                return _numbered(name, groups, tree.root)
            found: Classes = collections.defaultdict(list)
            for place, pictures, _ in groups:
                if "segmentations" not in place:  # CUB's masks sit in folders named like its classes.
                    for length in range(1, min(len(place), 2) + 1):
                        found["/".join(place[-length:])] += pictures
            missing = [label for labels in wanted.values() for label in labels if label not in found]
            if not missing:
                return {
                    split: {label: _trimmed(name, found[label]) for label in wanted[split]}
                    for split in SPLITS
                }
            fewest_missing = min(fewest_missing, missing, key=len)
    raise UserError(f"{tree.root} lacks {len(fewest_missing)} class(es) of {name}: {some(fewest_missing)}")


def _trimmed(name: str, pictures: list[Picture]) -> list[Picture]:
    """mini-ImageNet has 600 images a class, where ImageNet's own folders have about 1,300."""
    by_name = {picture.name: picture for picture in pictures if isinstance(picture, Path)}
    if name != "mini_imagenet" or len(by_name) <= _MINI_CLASS_SIZE:
        return pictures
    # In reverse order, so that the training set's `n0…` files come before the validation set's `ILSVRC…`.
    return [by_name[file] for file in sorted(by_name, reverse=True)[:_MINI_CLASS_SIZE]]


def _numbered(name: str, groups: list[Group], root: Path) -> Splits:
    splits: Splits = {split: {} for split in SPLITS}
    for (split, label), pictures, _ in sorted(groups, key=lambda group: group.place):
        splits[split].setdefault(label, []).extend(pictures)
    for split, labels in benchmarks()[name].items():
        if len(splits[split]) != len(labels):
            raise UserError(
                f"{root} holds {len(splits[split])} {split} classes, and {name} has {len(labels)}"
            )
    return splits


def image_files(path: Path) -> Iterator[Path]:
    """That file, or the images anywhere under that folder, one at a time."""
    if not path.is_dir():
        yield path
        return
    found = ignored = 0
    for _, file, is_folder in walk(path):
        if not is_folder and is_image(file):
            found += 1
            yield file
        elif not is_folder:
            ignored, example = ignored + 1, file
    if not found:
        raise UserError(f"{path} holds no images")
    if ignored:
        log.warning("ignored %d file(s) that are not images, such as %s", ignored, example)


def own_classes(tree: Tree, scratch: Path) -> tuple[Classes, dict[str, set[str]]]:
    """A user's classes in sorted order, and the splits that each is filed under."""
    # Beside class folders, an archive is the download that they came from, not one more class.
    if len({parts[:-1] for parts, path in tree.files if path.suffix.lower() in SUFFIXES}) < 2:
        tree.unpack(scratch)
    for reader in formats.readers("folder"):
        if groups := list(reader(tree, scratch)):
            break
    else:
        raise UserError(f"{tree.root} holds no images")
    if reader is formats.image_folders:
        groups = _class_folders(tree, groups)
    classes: Classes = collections.defaultdict(list)
    filed = collections.defaultdict(set)
    for (split, *label), pictures, _ in groups:
        classes["/".join(label)] += pictures
        filed["/".join(label)].add(SPLIT_NAMES.get(split.lower(), ""))
    return dict(sorted(classes.items())), filed


def _class_folders(tree: Tree, groups: list[Group]) -> list[Group]:
    """Renames groups as `(split or "", class)`: a class is a top folder, with everything under it."""
    places = [group.place for group in groups]
    depth = 0
    # A folder wraps the classes if it alone holds images, all in folders of its own.
    while all(len(place) > depth + 1 and place[depth] == places[0][depth] for place in places):
        depth += 1
    wrapper = places[0][:depth]
    by_split = all(len(p) > depth + 1 and p[depth].lower() in SPLIT_NAMES for p in places if len(p) > depth)
    level = depth + by_split

    def rename(place: Parts) -> Parts:
        return (place[depth] if by_split else "", place[level])

    kept = [Group(rename(place), pictures) for place, pictures, _ in groups if len(place) > level]
    if not kept:
        raise UserError(
            f"{tree.root} holds images but no class folders; put each class in a folder of its own"
        )
    filled = {group.place[1] for group in kept}
    candidates = (f for f in tree.folders if len(f) == level + 1 and f[:depth] == wrapper)
    empty = sorted(
        "/".join(f)
        for f in candidates
        if f[level] not in filled and (not by_split or f[depth].lower() in SPLIT_NAMES)
    )
    if empty:
        raise UserError(f"{tree.root} has class folder(s) with no images: {some(empty)}")
    used = {picture for group in kept for picture in group.pictures}
    if ignored := ["/".join(parts) for parts, path in tree.files if path not in used]:
        log.warning(
            "ignored %d file(s) that are outside the class folders, or are not images: %s",
            len(ignored),
            some(ignored),
        )
    return kept


def split_own_classes(classes: Classes, filed: dict[str, set[str]], seed: int, ways: int) -> Splits:
    """The user's splits where they separate classes. The rest is drawn by `seed`, a fifth to each if they suffice."""
    if shared := [name for name in classes if len(filed[name]) > 1]:
        log.warning("classes such as %s are in several splits, so all are merged and split afresh", shared[0])
    split_of = {name: "train" if shared else (next(iter(filed[name])) or "train") for name in classes}
    # Ranking by a hash of the name keeps most classes in their split when others are added.
    pool = sorted(
        (name for name in classes if split_of[name] == "train"),
        key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest(),
    )
    share = max(ways, len(classes) // 5)
    for split in ("test", "val"):
        if split not in split_of.values() and len(pool) >= share + ways:
            split_of |= dict.fromkeys(pool[:share], split)
            pool = pool[share:]
    return {split: {name: classes[name] for name in classes if split_of[name] == split} for split in SPLITS}
