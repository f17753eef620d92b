"""`lapid sort`: copies the images of a list into a folder for each label."""

import collections
import filecmp
import hashlib
import logging
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from lapid_jax.data import lists
from lapid_jax.errors import UserError
from lapid_jax.files import local
from lapid_jax.text import printable

log = logging.getLogger(__name__)


def _folder_name(label: str) -> str:
    """One name that any file system takes, and that leads nowhere else."""
    return re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$', "_", label)


def _folder_names(labels: set[str]) -> dict[str, str]:
    owners: dict[str, str] = {}
    for label in sorted(labels):
        # Many file systems ignore case.
        if (other := owners.setdefault(_folder_name(label).casefold(), label)) != label:
            raise UserError(f"the labels {other!r} and {label!r} would share a folder; rename one")
    return {label: _folder_name(label) for label in labels}


def _copy(image: Path, folder: Path) -> bool:
    """Whether it had to. Cameras reuse names, so one that is taken gets some of the file's digest."""
    folder.mkdir(parents=True, exist_ok=True)
    with image.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    for copy in (folder / image.name, folder / f"{image.stem}-{digest[:12]}{image.suffix}"):
        try:
            copy.touch(exist_ok=False)
        except FileExistsError:
            if copy.is_file() and filecmp.cmp(image, copy, shallow=False):
                return False
            continue
        try:
            shutil.copy2(image, copy)
        except BaseException:
            copy.unlink()
            raise
        return True
    raise UserError(f"cannot copy {image}: another file has the name {copy}")


def _name_stale_copies(folder: Path, filed: Iterable[tuple[Path, str]]) -> None:
    """Those that an earlier round left under a label that has since been corrected."""
    present = collections.defaultdict(list)
    for copy in filter(Path.is_file, folder.glob("*/*")):
        present[copy.name, copy.stat().st_size].append(copy)
    for image, name in filed:
        for copy in present[image.name, image.stat().st_size]:
            if copy.parent.name != name and filecmp.cmp(image, copy, shallow=False):
                log.warning(
                    "%s", printable(f"{copy} is now labelled {name}; you may want to delete that copy")
                )


def sort(table: Path, folder: Path) -> None:
    """It moves and replaces nothing, and a second time copies only what is new."""
    if not (listed := lists.read_list(table)):
        raise lists.needs_header(table)
    names = _folder_names({row.label for row in listed.rows})
    images = lists.on_disk(listed)
    filed = {
        (Path(str(image)), names[row.label]): None for row, image in zip(listed.rows, images, strict=True)
    }
    copied = sum(_copy(image, local(folder) / name) for image, name in filed)
    _name_stale_copies(folder, filed)
    notes = {"were there already": len(images) - copied, "have no label": listed.unlabelled}
    said = "".join(f"; {count} {note}" for note, count in notes.items() if count)
    log.info("copied %d images into %s%s", copied, folder, said)
