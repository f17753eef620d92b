"""The sources of images that `data.name` chooses among."""

import functools
import hashlib
import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from lapid_jax.data import classes, layout
from lapid_jax.data.archives import Spool
from lapid_jax.data.classes import Division, Found
from lapid_jax.data.images import ImageShape, Picture, as_picture
from lapid_jax.data.layout import Example
from lapid_jax.data.mixture import mixed
from lapid_jax.data.store import Split, cached_store
from lapid_jax.data.tfds import DOWNLOADS, download
from lapid_jax.data.tree import Tree, stamp
from lapid_jax.errors import UserError
from lapid_jax.files import cache_folder, write_whole
from lapid_jax.settings import Change, Group, Setting, Table, Traits, says, setting

_LARGEST_GLYPH = 256
_PATH_OPTION = "--config.data.path=PATH"
_OVERLAP_IMAGENET = ("mini_imagenet", "tiered_imagenet", "cub")


class Source:
    """Classes of images."""

    official: Mapping[str, Sequence[str]] = {}
    """The class names of a benchmark's splits, which files that only number their classes hide."""
    overlaps_imagenet = False
    splits_are_ours = False
    """Whether its splits serve only our training, so that a model trained elsewhere can be scored on all of it."""

    def open(self, shape: ImageShape, division: Division) -> dict[str, Split]:
        """The `train`, `val` and `test` splits, decoded on first use."""
        raise NotImplementedError

    def check(self, workdir: Path, option: str) -> None:
        """Refuses quickly what cannot be trained in that folder. `option` is how the user would give a path."""

    def prepare(self, shape: ImageShape) -> dict[str, Split]:
        """Decodes it, so that training need not."""
        return self.open(shape, Division())


class Glyphs(Source):
    """Characters drawn from fonts."""

    def open(self, shape: ImageShape, division: Division) -> dict[str, Split]:
        def draw(spool: Spool) -> Found:
            from lapid_jax.data.glyphs import (
                glyph_classes,  # Slow to import, and a warm cache needs no fonts.
            )

            drawn = [
                Example(picture, name) for name, pictures in glyph_classes().items() for picture in pictures
            ]
            return classes.divided(drawn, division._replace(ways=0))

        if shape.size > _LARGEST_GLYPH:
            raise UserError(f"glyphs are small drawings: lower data.image_size to at most {_LARGEST_GLYPH}")
        versions = str([importlib.metadata.version(package) for package in ("matplotlib", "pillow")])
        return cached_store(("glyphs", division.seed), versions, shape, draw)


def _existing(path: str) -> Path:
    found = Path(path).expanduser().resolve()
    if not found.exists():
        raise UserError(f"{found} does not exist")
    return found


@dataclass(frozen=True)
class Folder(Source):
    """A user's own classes."""

    path: str
    class_depth: Annotated[
        int,
        Setting("How deep the class folders lie; 0 tells by their names", Change.FREELY, low=0, high=32),
    ] = 0
    splits_are_ours = True

    def _root(self, option: str = _PATH_OPTION) -> Path:
        if not self.path:
            raise UserError(f"folder needs {option}; it reads your own class folders, or a list")
        return _existing(self.path)

    def check(self, workdir: Path, option: str) -> None:
        if workdir.resolve().is_relative_to(self._root(option)):
            raise UserError(
                f"{workdir} is inside data.path, where it would be a class; choose another --workdir"
            )

    def open(self, shape: ImageShape, division: Division) -> dict[str, Split]:
        tree = Tree.scan(self._root())

        def find(spool: Spool) -> Found:
            examples = layout.examples_in(tree, spool, self.class_depth)
            layout.note_near_names(examples, tree.notes)
            found = classes.divided(examples, division, tree.notes)
            # A list may name files elsewhere, which the cache must watch too.
            listed = [example.picture for example in examples if example.listed]
            return found._replace(watched=[str(file) for file in listed if isinstance(file, Path)])

        source = ("folder", str(tree.root), tuple(division), self.class_depth)
        return cached_store(source, tree.fingerprint(), shape, find)


@says(Traits(ignores=("data.split_seed",)))
class Benchmark(Source):
    """A published list of classes, applied to whatever `path` holds, or else to what `prepare` was given."""

    def __init__(self, name: str, path: str) -> None:
        self._name, self._path = name, path
        self._pointer = cache_folder() / "prepared" / f"{name}.txt"
        self.official = classes.benchmarks()[name]
        self.overlaps_imagenet = name in _OVERLAP_IMAGENET

    def _root(self, option: str = _PATH_OPTION) -> Path:
        if not self._path and not self._pointer.exists():
            advice = f"or run `lapid prepare {self._name}` to download it"
            if self._name not in DOWNLOADS:
                advice = (
                    "ImageNet may not be redistributed: get the benchmark, or ILSVRC-2012 from image-net.org"
                )
            raise UserError(f"{self._name} needs {option}; {advice}")
        return _existing(self._path or self._pointer.read_text())

    def check(self, workdir: Path, option: str) -> None:
        self._root(option)

    def open(self, shape: ImageShape, division: Division) -> dict[str, Split]:
        tree = Tree.scan(self._root(), classes.wanted_by(self._name))
        find = functools.partial(classes.benchmark_classes, self._name, tree)
        return cached_store((self._name, str(tree.root), ()), tree.fingerprint(), shape, find)

    def prepare(self, shape: ImageShape) -> dict[str, Split]:
        if not self._path and self._name in DOWNLOADS:
            self._path = str(download(DOWNLOADS[self._name]))
        root, splits = self._root("--source PATH"), super().prepare(shape)
        write_whole(self._pointer, str(root))
        return splits


def _identity(picture: Picture) -> bytes:
    if isinstance(picture, np.ndarray):
        return ascii((picture.shape, picture.dtype)).encode() + picture.tobytes()
    if isinstance(picture, Image.Image):
        return (
            ascii((picture.size, picture.mode, picture.getpalette(), picture.info)).encode()
            + picture.tobytes()
        )
    if isinstance(picture, bytes):
        return picture
    path = Path(str(picture)).absolute()
    return ascii((str(path), stamp(path))).encode()


class Given(Source):
    """What a user's function gave: `{class: images}`, or such a dict for each of `train`, `val` and `test`."""

    def __init__(self, name: str, given: Mapping[Any, Any]) -> None:
        nested = isinstance(given, Mapping) and any(isinstance(value, Mapping) for value in given.values())
        if not isinstance(given, Mapping) or (nested and not set(given) <= set(classes.SPLITS)):
            raise UserError(
                f"the source {name} must give {{class: images}}, or that for each of train, val and test"
            )
        self._name, self._groups, self.splits_are_ours = name, given if nested else {"": given}, not nested

    def open(self, shape: ImageShape, division: Division) -> dict[str, Split]:
        examples, labels, digest = [], set(), hashlib.sha256()
        for split, group in self._groups.items():
            for label, images in group.items():
                if str(label) in labels:
                    raise UserError(
                        f"the source {self._name} gives the class {label} twice; no two splits may share a name"
                    )
                labels.add(str(label))
                if not (pictures := list(map(as_picture, images))):
                    raise UserError(f"the source {self._name} gives no images of the class {label}")
                digest.update(ascii((split, label, len(pictures))).encode())
                for picture in pictures:
                    examples.append(Example(picture, str(label), split))
                    digest.update(_identity(picture))
        source = ("given", self._name, *division)
        return cached_store(
            source, digest.hexdigest(), shape, lambda spool: classes.divided(examples, division)
        )


class Mixture(Source):
    """Several sources. Each episode comes from one of them, and each keeps its own splits."""

    def __init__(
        self,
        path: str,
        sources: Annotated[
            Sequence[str], Setting("Names of sources, or of class folders, in data.path", Change.EVALUATION)
        ] = (),
        weights: Annotated[
            Sequence[float], Setting("How often each is drawn; none for equally", Change.EVALUATION, low=1e-6)
        ] = (),
    ) -> None:
        if not sources or len(set(sources)) < len(sources) or "mixture" in sources:
            raise UserError("a mixture needs data.sources: the names of other sources, each once")
        if weights and len(weights) != len(sources):
            raise UserError(f"data.weights needs a number for each of the {len(sources)} data.sources")
        self._weights = dict(zip(sources, weights or [1.0] * len(sources), strict=True))
        self._parts = {name: self._part(name, path) for name in sources}
        self.overlaps_imagenet = any(part.overlaps_imagenet for part in self._parts.values())

    @staticmethod
    def _part(name: str, root: str) -> Source:
        path = str(Path(root, name)) if root else ""
        if name not in SOURCES:
            return Folder(path)
        if "path" not in SOURCES.arguments(name, ["data.path"]):
            return _as_source(name, SOURCES[name]())
        # A benchmark that is not there may have been prepared.
        return _as_source(name, SOURCES[name](path=path if Path(path).expanduser().exists() else ""))

    def check(self, workdir: Path, option: str) -> None:
        for name, part in self._parts.items():
            part.check(workdir, f"{option}, with {name} inside it")

    def open(self, shape: ImageShape, division: Division) -> dict[str, Split]:
        opened = {name: part.open(shape, division) for name, part in self._parts.items()}
        self.official = {
            split: [
                label
                for name, part in self._parts.items()
                for label in part.official.get(split, opened[name][split].names)
            ]
            for split in classes.SPLITS
        }
        return mixed(opened, self._weights)


SOURCES: Table[Source | Mapping[Any, Any]] = Table(
    "data",
    {
        "glyphs": Glyphs,
        "folder": Folder,
        "mixture": Mixture,
        **{name: functools.partial(Benchmark, name) for name in classes.benchmarks()},
    },
)


@dataclass(frozen=True)
class Data(Group, section="data"):
    """Which images, and where they are."""

    name: str = setting("glyphs", "The source of images", Change.EVALUATION, choices=SOURCES)
    # The images themselves are compared, by their digest.
    path: str = setting("", "A folder or a file", Change.FREELY, on_request=True)
    split_seed: int = setting(0, "Divides classes that come without splits", Change.EVALUATION, low=0)


def _as_source(name: str, built: Source | Mapping[Any, Any]) -> Source:
    return built if isinstance(built, Source) else Given(name, built)


def source_of(config: ConfigDict) -> Source:
    """The source that a config chooses."""
    return _as_source(config.data.name, SOURCES.build(config))


def check_source(config: ConfigDict, workdir: Path, option: str = _PATH_OPTION) -> None:
    """`Source.check`, for a run that reads images from a path. A user's own function is not called for this."""
    entry = SOURCES.get(config.data.name)
    if "path" in config.data and isinstance(getattr(entry, "func", entry), type):
        source_of(config).check(workdir, option)
