"""Opens a data set by name."""

import hashlib
import importlib.metadata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lapid_jax.data import classes
from lapid_jax.data.images import ImageShape, Picture, as_picture
from lapid_jax.data.store import Split, cached_store
from lapid_jax.data.tfds import DOWNLOADS, download
from lapid_jax.data.tree import Tree
from lapid_jax.errors import UserError, unknown
from lapid_jax.files import cache_folder, write_whole

SOURCES: dict[str, Callable[..., Mapping[str, Any]]] = {}
"""Users' own: functions that give what `open_given` takes."""

_IMAGENET = (
    "ImageNet may not be redistributed: get a copy of the benchmark, or ILSVRC-2012 from image-net.org"
)
_HOW_TO_OBTAIN = {
    "mini_imagenet": _IMAGENET,
    "tiered_imagenet": _IMAGENET,
    "folder": "it reads a folder of your own class folders",
}


def _pointer(name: str) -> Path:
    return cache_folder() / "prepared" / f"{name}.txt"


def _check_name(name: str) -> None:
    if name not in (known := ["glyphs", "folder", *classes.benchmarks()]):
        raise unknown("data set", name, [*known, *SOURCES])


def locate(name: str, path: str, option: str = "--config.data.path=PATH") -> Path:
    """`path`, or else where `prepare` found the data set. `option` is how the user would give a path."""
    if not path and not _pointer(name).exists():
        advice = _HOW_TO_OBTAIN.get(name, f"or run `lapid prepare {name}` to download it")
        raise UserError(f"{name} needs {option}; {advice}")
    found = Path(path or _pointer(name).read_text()).expanduser().resolve()
    if not found.exists():
        raise UserError(f"{found} does not exist")
    return found


def open_data(
    name: str, path: str, shape: ImageShape, split_seed: int = 0, ways: int = 5
) -> dict[str, Split]:
    """The `train`, `val` and `test` splits of a data set, decoded on first use.

    Args:
        name: `"glyphs"`, `"folder"`, or a benchmark.
        path: Where it is. Empty means where `prepare` found it.
        shape: The size and channels to decode to.
        split_seed: Divides the classes of `glyphs` and `folder`.
        ways: The fewest classes that such a division leaves in a split.
    """
    _check_name(name)
    if name == "glyphs":
        if path:
            raise UserError(
                "glyphs are drawn, not read from data.path; for your own images use --config folder"
            )
        versions = str([importlib.metadata.version(package) for package in ("matplotlib", "pillow")])
        return cached_store((name, split_seed), versions, shape, lambda scratch: _glyphs(split_seed))
    tree = Tree.scan(locate(name, path))

    def find(scratch: Path) -> classes.Splits:
        if name != "folder":
            return classes.benchmark_classes(name, tree, scratch)
        return classes.split_own_classes(*classes.own_classes(tree, scratch), split_seed, ways)

    source = (name, str(tree.root), (split_seed, ways) if name == "folder" else ())
    try:
        return cached_store(source, tree.fingerprint(), shape, find, benchmark=name != "folder")
    except UserError as error:
        raise UserError(tree.as_given(str(error))) from error


def _identity(picture: Picture) -> bytes:
    if isinstance(picture, np.ndarray):
        return ascii((picture.shape, picture.dtype)).encode() + picture.tobytes()
    if isinstance(picture, bytes):
        return picture
    status = Path(picture).stat()
    return ascii((str(Path(picture).absolute()), status.st_size, status.st_mtime_ns)).encode()


def open_given(
    name: str, given: Mapping[Any, Any], shape: ImageShape, split_seed: int, ways: int
) -> dict[str, Split]:
    """The splits of `{class: images}`, or of such a dict for each of `train`, `val` and `test`."""
    nested = isinstance(given, Mapping) and any(isinstance(value, Mapping) for value in given.values())
    if not isinstance(given, Mapping) or (nested and not set(given) <= set(classes.SPLITS)):
        raise UserError(
            f"the source {name} must give {{class: images}}, or that for each of train, val and test"
        )
    members: classes.Classes = {}
    filed, digest = {}, hashlib.sha256()
    for split, group in (given if nested else {"": given}).items():
        for label, images in group.items():
            if str(label) in members:
                raise UserError(
                    f"the source {name} gives the class {label} twice; no two splits may share a name"
                )
            members[str(label)], filed[str(label)] = list(map(as_picture, images)), {split}
            digest.update(ascii((split, label, len(members[str(label)]))).encode())
            for picture in members[str(label)]:
                digest.update(_identity(picture))
    return cached_store(
        ("given", name, split_seed, ways),
        digest.hexdigest(),
        shape,
        lambda scratch: classes.split_own_classes(dict(sorted(members.items())), filed, split_seed, ways),
    )


def _glyphs(seed: int) -> classes.Splits:
    from lapid_jax.data.glyphs import (
        glyph_classes,
    )  # The font libraries load slowly, and a warm cache needs none.

    drawn = glyph_classes()
    return classes.split_own_classes(drawn, {name: {""} for name in drawn}, seed, ways=0)


def prepare(name: str, shape: ImageShape, source: str = "") -> dict[str, Split]:
    """Decodes a data set from `source`, or from a download, so that training needs no `data.path`."""
    _check_name(name)
    if not source and name in _HOW_TO_OBTAIN:
        raise UserError(f"{name} needs --source PATH; {_HOW_TO_OBTAIN[name]}")
    if not source and name in DOWNLOADS:
        source = str(download(DOWNLOADS[name]))
    splits = open_data(name, source, shape)
    if source and name != "folder":
        write_whole(_pointer(name), str(Path(source).expanduser().resolve()))
    return splits
