"""tensorflow-datasets without TensorFlow: its downloads, and the data sets that it has prepared."""

import collections
import fnmatch
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from lapid_jax.data.archives import File, Member, Parts, Spool, part_of
from lapid_jax.errors import UserError
from lapid_jax.files import cache_folder

_MAX_RECORD_BYTES = 10**9
_CIFAR = ("https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",)
DOWNLOADS = {
    "cifar_fs": _CIFAR,
    "fc100": _CIFAR,
    "omniglot": tuple(
        f"https://github.com/brendenlake/omniglot/raw/master/python/images_{half}.zip"
        for half in ("background", "evaluation")
    ),
    "cub": ("https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz?download=1",),
}
"""Addresses for which tensorflow-datasets carries checksums."""


def download(urls: tuple[str, ...]) -> Path:
    """A folder holding those files, each whole and checked."""
    from tensorflow_datasets.core.download import download_manager  # Takes a second to import.

    names = [url.partition("?")[0].rpartition("/")[2] for url in urls]
    folder = cache_folder() / "downloads" / names[0].partition(".")[0]
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        for stale in folder.glob(".partial*"):
            shutil.rmtree(stale)
        for url, name in zip(urls, names, strict=True):
            if (folder / name).exists():
                continue
            with tempfile.TemporaryDirectory(prefix=".partial", dir=folder) as partial:
                manager = download_manager.DownloadManager(
                    download_dir=partial, force_checksums_validation=True
                )
                try:
                    Path(manager.download(url)).replace(folder / name)
                except Exception as error:  # Its failures share no base class.
                    wrong = isinstance(error, download_manager.NonMatchingChecksumError)
                    reason = "its checksum is wrong" if wrong else " ".join(str(error).split())[:300]
                    raise UserError(
                        f"cannot download {url} (get it yourself and pass --source): {reason}"
                    ) from error
    return folder


def _records(shard: File, spool: Spool) -> Iterator[tuple[bytes, int | None]]:
    """Each record, with where it starts in the shard if it lies there uncompressed."""
    if ".array_record" in shard.name:
        from array_record.python.array_record_module import ArrayRecordReader

        reader = ArrayRecordReader(str(spool.on_disk(shard)))
        yield from ((reader.read(), None) for _ in range(reader.num_records()))
        return
    with shard.open("rb") as file:
        # A TFRecord is a length, its checksum, the data, and the data's checksum.
        while header := file.read(12):
            start, length = file.tell(), int.from_bytes(header[:8], "little")
            if length > _MAX_RECORD_BYTES or len(record := file.read(length + 4)) < length + 4:
                raise UserError(f"{shard} is cut short or damaged")
            yield record[:length], start


def _names(folder: Mapping[str, File], feature: str) -> list[str]:
    file = folder.get(f"{feature}.labels.txt") or folder.get(f"{feature}-labels.txt")
    return file.read_bytes().decode().splitlines() if file else []


def read_prepared(
    folder: Mapping[str, File], spool: Spool, wanted: Callable[[str], bool]
) -> dict[Parts, list[Member]]:
    """The images of the wanted classes of a prepared data set, by split and class. `folder` is its files by name."""
    from tensorflow_datasets.proto import tf_example_pb2

    info, names, alphabets = folder["dataset_info.json"], _names(folder, "label"), _names(folder, "alphabet")

    def class_of(features: Any) -> str:
        if "image" not in features or "label" not in features:
            raise UserError(
                f"the data of {info} needs the features image and label; it has {', '.join(features)}"
            )
        if (label := features["label"].int64_list.value[0]) < 0:  # An unlabelled test split.
            return ""
        if alphabets:  # Omniglot's classes are known by alphabet and position.
            alphabet, position = (
                features[key].int64_list.value[0] for key in ("alphabet", "alphabet_char_id")
            )
            return f"{alphabets[alphabet]}/character{position + 1:02}"
        if "label_name" in features:  # CUB's labels are only numbers.
            return features["label_name"].bytes_list.value[0].decode()
        return names[label] if names else str(label)

    groups: dict[Parts, list[Member]] = collections.defaultdict(list)
    for split in json.loads(info.read_bytes())["splits"]:
        shards = sorted(fnmatch.filter(folder, f"*-{split['name']}.*-of-*"))
        if not shards or len(shards) != len(split["shardLengths"]):
            raise UserError(f"the data of {info} lacks files of its {split['name']} split")
        for shard in map(folder.__getitem__, shards):
            for number, (record, start) in enumerate(_records(shard, spool)):
                features = tf_example_pb2.Example.FromString(record).features.feature
                if not (name := class_of(features)) or not wanted(name):
                    continue
                image, place = features["image"].bytes_list.value[0], f"{shard}/{number}"
                if start is None:
                    spool.take(len(image), str(shard))
                    member = spool.add(io.BytesIO(image), place)
                else:
                    member = part_of(shard, start + record.index(image), len(image), place)
                groups[split["name"], name].append(member)
    return dict(groups)
