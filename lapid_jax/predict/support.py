"""The examples that `predict` learns from, kept apart from the images that it classifies."""

import collections
import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from lapid_jax.data import layout
from lapid_jax.data.archives import File, Spool
from lapid_jax.data.images import image_files
from lapid_jax.data.layout import Example
from lapid_jax.data.tree import Tree
from lapid_jax.errors import UserError, some
from lapid_jax.text import printable

log = logging.getLogger(__name__)


@contextlib.contextmanager
def examples_of(sources: Sequence[str | os.PathLike[str]], class_depth: int = 0) -> Iterator[list[Example]]:
    """Those of any folders, archives and lists. They can be read for as long as the context lasts."""
    with tempfile.TemporaryDirectory() as scratch:
        spool, examples, notes = Spool(Path(scratch)), list[Example](), list[str]()
        for source in sources:
            tree = Tree.scan(Path(source))
            examples += layout.examples_in(tree, spool, class_depth)
            notes += tree.notes
        layout.note_near_names(examples, notes)
        for note in notes:
            log.warning("%s", printable(note))
        yield examples


def _content(file: File) -> tuple[bytes, int]:
    """Its digest and size. Reading the image will name a file that cannot be read."""
    try:
        content = file.read_bytes()
    except Exception:  # An archive's decoders share no base class.
        return b"", -1
    return hashlib.sha256(content).digest(), len(content)


def apart(examples: Sequence[Example], queries: Sequence[Path]) -> tuple[list[Example], dict[Path, str]]:
    """The examples to learn from, and the label of each query that is one of them, or a copy of one.

    Images filed under validation or test stop being examples when they are queries.
    """
    by_content, sizes = collections.defaultdict(list), set()
    for index, example in enumerate(examples):
        if isinstance(example.picture, File):
            digest, size = _content(example.picture)
            by_content[digest].append(index)
            sizes.add(size)
    has_training = any(example.split not in ("val", "test") for example in examples)
    held_out, given, in_folders = set(), {}, {}
    for query in (file for path in queries for file in image_files(path, quiet=True)):
        if not query.is_file() or query.stat().st_size not in sizes:
            continue
        for index in by_content.get(_content(query)[0], ()):
            picture, label, split, listed = examples[index]
            if has_training and split in ("val", "test"):
                held_out.add(index)
                continue
            given[query] = label
            if not listed and isinstance(picture, Path) and picture.resolve() == query.resolve():
                in_folders[label] = query
    kept = [example for index, example in enumerate(examples) if index not in held_out]
    if 0 < len(in_folders) < len({example.label for example in kept}):
        raise UserError(
            f"{min(in_folders.values())} is inside --support, where it is an example of the class "
            f"{some(sorted(in_folders))}; move the images to classify out of it"
        )
    if lost := {examples[index].label for index in held_out} - {example.label for example in kept}:
        raise UserError(f"every example of {some(sorted(lost))} is among the images to classify")
    if held_out:
        log.warning(
            "%d validation or test image(s) of --support are queries, and so not examples", len(held_out)
        )
    return kept, given
