"""What counts as a class among a user's files. A layout that could mean two things is refused."""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lapid_jax import text
from lapid_jax.data import formats, lists
from lapid_jax.data.archives import File, Parts, Spool, archive_stem
from lapid_jax.data.images import Picture, has_image_suffix, is_image
from lapid_jax.data.tree import Tree
from lapid_jax.errors import UserError, some

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "eval", "evaluation", "holdout"),
}
_FILLER = {
    "set",
    "data",
    "dataset",
    "images",
    "image",
    "imgs",
    "img",
    "photos",
    "pictures",
    "files",
    "split",
    "seg",
}
_NO_LABEL = {
    "unsorted",
    "unlabelled",
    "unlabeled",
    "query",
    "queries",
    "inbox",
    "tosort",
    "toclassify",
    "pred",
    "predict",
}
_DATE = re.compile(r"(19|20)\d\d([-_. ]?\d\d){0,2}")
_CHOICE = "--class-depth (data.class_depth in training)"


class Example(NamedTuple):
    """One labelled picture."""

    picture: Picture
    label: str
    split: str = ""
    """Where the user filed it, if anywhere."""
    listed: bool = False
    """Whether its label comes from a list, not from its folder."""


def _words(name: str) -> str:
    """A folder's name without its numbers, punctuation and words such as `set`."""
    return "".join(word for word in re.findall(r"[^\W\d_]+", name.lower()) if word not in _FILLER)


def split_of(name: str) -> str:
    """The split that a name such as `Training set` stands for, if any."""
    word = _words(name).removesuffix("set")
    return next((split for split, words in _SPLIT_WORDS.items() if word in words), "")


def _could_be_class(name: str) -> bool:
    """False for what people call the folders inside a class: `2019`, `images`, `test`."""
    is_filler = name.lower() in _FILLER
    return not (
        is_filler or _DATE.fullmatch(name) or split_of(name) in ("val", "test") or name.lower() == "train"
    )


def _holds_unlabelled(name: str) -> bool:
    return _words(name) in _NO_LABEL or split_of(name) in ("val", "test")  # A train may be a class.


def _ambiguous(tree: Tree, reason: str, depth: int) -> UserError:
    return UserError(
        f"which folders of {tree.root} are the classes? {reason}. Rearrange them, or give {_CHOICE}: "
        f"{depth + 1} for the upper folders, {depth + 2} for those inside them"
    )


def _below(places: Iterable[Parts], depth: int) -> dict[str, set[str]]:
    """Each folder at that depth, with its folders that hold images, and `""` if it holds some itself."""
    below = collections.defaultdict(set)
    for place in places:
        if len(place) > depth:
            below[place[depth]].add(place[depth + 1] if len(place) > depth + 1 else "")
    return below


def _check_classes(tree: Tree, places: Sequence[Parts], depth: int) -> None:
    """Refuses the folders at that depth as classes if they may be something else."""
    below = _below(places, depth)
    labels = set(map(text.tidy, below))
    nested = {name: set(filter(_could_be_class, inner - {""})) for name, inner in below.items()}
    all_divided = all(len(names) > 1 for names in nested.values())
    uses = collections.Counter(inner for names in nested.values() for inner in names)
    for name, inner in below.items():
        if _holds_unlabelled(name):
            raise UserError(
                f"{name} in {tree.root} looks like images to classify, not like a class. Move it out, "
                f"or if it is a class give {_CHOICE} as {depth + 1}"
            )
        if others := labels & set(map(text.tidy, inner)) - {text.tidy(name)}:
            raise _ambiguous(tree, f"{min(others)} stands both beside {name} and inside it", depth)
        # Beside a class's own images, folders are part of it, unless they look like a set of classes.
        like_a_set = "" not in inner or all_divided or any(uses[folder] > 1 for folder in nested[name])
        may_wrap = len(below) == 1 and len(inner) > 1
        if may_wrap or (like_a_set and len(nested[name]) > 1):
            raise _ambiguous(tree, f"{name} holds folders such as {some(sorted(inner - {''}), 2)}", depth)
    if all("" not in inner for inner in below.values()) and any(
        names - {name} for name, names in nested.items()
    ):
        raise _ambiguous(tree, f"Each of {some(below, 3)} holds only a folder", depth)


def _class_depth(tree: Tree, places: Sequence[Parts]) -> tuple[int, set[str]]:
    """How many folders lie above the classes, and those beside the splits that hold unlabelled images."""
    depth, unlabelled = 0, set[str]()
    while True:
        below = _below([place for place in places if not unlabelled.intersection(place[:depth])], depth)
        splits = {name for name, inner in below.items() if split_of(name) and any(inner)}
        if splits != below.keys():  # `train/2019` beside `car/2019` is a class.
            splits = {name for name in splits if any(map(_could_be_class, below[name] - {""}))}
        others = {name for name in below.keys() - splits if not _holds_unlabelled(name)}
        if splits and others:
            raise _ambiguous(
                tree, f"{min(splits)} looks like a split, and {min(others)} beside it does not", depth
            )
        if not splits and not _only_wraps(below, places, depth):
            return depth, unlabelled
        if len(below) > 1:
            unlabelled |= {
                name for name in below if name not in splits or _has_no_classes(name, below, places, depth)
            }
        depth += 1


def _only_wraps(below: dict[str, set[str]], places: Sequence[Parts], depth: int) -> bool:
    """Whether all folders at that depth have one name, and hold the classes. `cat/images/` alone is a class."""
    inside = set().union(*below.values())
    if len(below) != 1 or "" in inside:
        return False
    return len(inside) > 1 or _could_be_class(min(inside)) or any(len(place) > depth + 2 for place in places)


def _has_no_classes(split: str, below: dict[str, set[str]], places: Sequence[Parts], depth: int) -> bool:
    """As in `test/unknown/` or `test/images/`: one flat folder that no other split has, and that names no class."""
    (inner, *more), elsewhere = below[split], set().union(*(below[name] for name in below if name != split))
    is_flat = all(len(place) <= depth + 2 for place in places if place[depth : depth + 1] == (split,))
    unnamed = inner.lower() == "unknown" or _holds_unlabelled(inner) or not _could_be_class(inner)
    return not more and is_flat and unnamed and inner not in elsewhere


def _from_folders(tree: Tree, images: dict[Parts, File], class_depth: int) -> list[Example]:
    """A class is a folder, with everything under it."""
    places = list(dict.fromkeys(parts[:-1] for parts in images))
    depth, unlabelled = (class_depth - 1, set()) if class_depth else _class_depth(tree, places)
    kept = {place for place in places if len(place) > depth and not unlabelled.intersection(place[:depth])}
    if not kept:
        raise UserError(
            f"{tree.root} holds images but no class folders; put each class in a folder of its own"
        )
    if not class_depth:
        _check_classes(tree, sorted(kept), depth)
    labels, parents = {text.tidy(place[depth]) for place in kept}, {place[:depth] for place in kept}
    beside = (folder for folder in tree.folders if folder[:-1] in parents)
    if empty := sorted("/".join(folder) for folder in beside if text.tidy(folder[-1]) not in labels):
        raise UserError(f"{tree.root} has class folder(s) with no images: {some(empty)}")
    if ignored := ["/".join(parts) for parts in tree.files if parts not in images or parts[:-1] not in kept]:
        tree.notes.append(
            f"ignored {len(ignored)} file(s) that are outside the class folders, or are not images: {some(ignored)}"
        )
    splits = {place: next(filter(None, map(split_of, reversed(place[:depth]))), "") for place in kept}
    return [
        Example(file, text.tidy(parts[depth]), splits[parts[:-1]])
        for parts, file in images.items()
        if parts[:-1] in kept
    ]


def _from_list(tree: Tree, listed: lists.Listed, files: Sequence[File]) -> list[Example]:
    if listed.unlabelled:
        tree.notes.append(f"left out {listed.unlabelled} row(s) of {listed.file} that have no label")
    if strange := [row for row in listed.rows if row.split and not split_of(row.split)]:
        raise UserError(f"{listed.file}, line {strange[0].line}: the split must be train, val or test")
    whole = _split_of_list((listed.file.name,))
    return [
        Example(file, row.label, split_of(row.split) or whole, listed=True)
        for row, file in zip(listed.rows, files, strict=True)
    ]


def _check_unread(file: File, images: dict[Parts, File]) -> None:
    """Refuses a table that names the images under a header that we do not know, unless it repeats their folders."""
    folders = collections.defaultdict(set)
    for *place, name in images:
        stem = PurePosixPath(name).stem
        for key in (name,) if stem.isdigit() else (name, stem):
            folders[key].update(place)
    for line in lists.lines_of(file)[:100]:
        cells = {cell.strip(' "\n') for cell in re.split(r"[,;\t|]", line)}
        names = {cell.replace("\\", "/").rpartition("/")[2] for cell in cells} & folders.keys()
        if any(not folders[name] & cells for name in names) and len(cells) > 1:
            raise lists.needs_header(file)


def _split_of_list(parts: Parts) -> str:
    return split_of(PurePosixPath(parts[-1]).stem)


def _lists_in(tree: Tree, images: dict[Parts, File]) -> dict[Parts, lists.Listed]:
    """One list, or one for each split, or none."""
    tables = {parts: file for parts, file in tree.files.items() if parts[-1].lower().endswith(lists.SUFFIXES)}
    found = {parts: listed for parts, file in tables.items() if (listed := lists.read_list(file))}
    for parts in sorted(tables.keys() - found.keys()):
        if _split_of_list(parts):
            raise lists.needs_header(tables[parts])
        if not found:
            _check_unread(tables[parts], images)
    if len(found) > 1 and not all(map(_split_of_list, found)):
        names = some("/".join(parts) for parts in found)
        raise UserError(f"{tree.root} holds several lists ({names}); give the one that you mean in its place")
    return found


def _from_lists(tree: Tree, images: dict[Parts, File]) -> list[Example]:
    """What the lists in a folder say, if it has any, and if its folders say nothing else."""
    found, examples = _lists_in(tree, images), []
    for parts, listed in found.items():
        examples += _from_list(tree, listed, lists.files_of(listed, tree, parts[:-1]))
    if not examples:
        return []
    label_of = {_identity(example.picture): example.label for example in examples}
    given = {parts: label_of.get(_identity(file)) for parts, file in images.items()}
    labels, lists_none = set(label_of.values()), not any(given.values())
    for parts, label in () if all(map(_split_of_list, found)) else given.items():
        filed = labels.intersection(map(text.tidy, parts[:-1]))
        if lists_none or (filed and label not in filed):
            raise UserError(
                f"the folders of {tree.root} and the list {'/'.join(min(found))} disagree about {'/'.join(parts)}; "
                "give the list in place of the folder, or move it away"
            )
    if unlisted := ["/".join(parts) for parts, label in given.items() if not label]:
        tree.notes.append(
            f"{len(unlisted)} image(s) have no label in a list, and are not used: {some(unlisted, 3)}"
        )
    return examples


def _identity(picture: Picture) -> object:
    return picture.resolve() if isinstance(picture, Path) else picture


def _open_archives(tree: Tree, spool: Spool) -> None:
    """Beside class folders, an archive is left out if it is what they were unpacked from, or has no images."""
    loose = {parts[:-1] for parts in tree.files if has_image_suffix(parts[-1])}
    known = {name for place in loose for name in place}

    def is_known(parts: Parts) -> bool:
        folders = [name for name in parts[:-1] if _could_be_class(name)] or parts[:-1]
        return not has_image_suffix(parts[-1]) or folders[-1] in known

    for parts in tree.archives() if len(loose) > 1 else ():
        inside = Tree(tree.root, files={parts[-1:]: tree.files[parts]})
        if archive_stem(parts[-1]) not in known:
            inside.open_archives(spool)
        if all(map(is_known, inside.files)):
            tree.notes.append(f"ignored {tree.files.pop(parts)}, which adds no class to the folders")
    tree.open_archives(spool)


def _near_names(labels: Iterable[str]) -> list[str]:
    alike = collections.defaultdict(list)
    for label in sorted(labels):
        alike[re.sub(r"[ _-]|^0+", "", label.casefold())].append(label)
    return [" and ".join(names) for names in alike.values() if len(names) > 1]


def note_near_names(examples: Sequence[Example], notes: list[str]) -> None:
    """Points out classes that may be one, though letters of either case are real classes too."""
    if near := _near_names({example.label for example in examples}):
        notes.append(
            f"these are taken as different classes, though their names are nearly the same: {some(near)}"
        )


def given_list(path: Path) -> tuple[lists.Listed, list[File]] | None:
    """The list at that path with its files, or None if the path is a folder or another form of data."""
    if not path.is_file() or archive_stem(path.name) or path.suffix.lower() == ".pkl":
        return None
    if is_image(path):
        raise UserError(f"{path} is one image; give a folder of class folders, or a list")
    if not (listed := lists.read_list(path)):
        raise lists.needs_header(path)
    return listed, lists.on_disk(listed)


def examples_in(tree: Tree, spool: Spool, class_depth: int = 0) -> list[Example]:
    """The labelled pictures of a list, a folder or an archive. What the user should know goes in `tree.notes`."""
    if given := given_list(tree.root):
        return _from_list(tree, *given)
    _open_archives(tree, spool)
    for reader in formats.OF_ANY_DATA:
        if groups := list(reader(tree, spool)):
            return [
                Example(x, group.place[-1], split_of(group.place[0]))
                for group in groups
                for x in group.pictures
            ]
    images = {parts: file for parts, file in tree.files.items() if is_image(file)}
    examples = [] if class_depth else _from_lists(tree, images)
    if not examples and not images:
        raise UserError(f"{tree.root} holds no images")
    return examples or _from_folders(tree, images, class_depth)
