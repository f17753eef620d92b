"""tensorflow-datasets without TensorFlow: its downloads, and the data sets that it has prepared."""

import collections
import json
import shutil
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from lapid_jax.errors import UserError
from lapid_jax.files import cache_folder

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


def _records(path: Path) -> Iterator[bytes]:
    if ".array_record" in path.name:
        from array_record.python.array_record_module import ArrayRecordReader

        yield from ArrayRecordReader(str(path)).read_all()
        return
    with path.open("rb") as file:
        # A TFRecord is a length, its checksum, the data, and the data's checksum.
        while header := file.read(12):
            length = struct.unpack("<Q", header[:8])[0] if len(header) == 12 else path.stat().st_size
            if file.tell() + length + 4 > path.stat().st_size:
                raise UserError(f"{path} is cut short")
            yield file.read(length + 4)[:length]


def read_prepared(folder: Path, scratch: Path) -> dict[tuple[str, ...], list[Path]]:
    """The images of a prepared data set that has `image` and `label` features, by split and class."""
    from tensorflow_datasets.proto import tf_example_pb2

    splits = json.loads((folder / "dataset_info.json").read_text())["splits"]
    label_files = sorted(folder.glob("label[.-]labels.txt"))
    names = label_files[0].read_text(encoding="utf-8").splitlines() if label_files else []
    alphabet_files = sorted(folder.glob("alphabet[.-]labels.txt"))
    alphabets = alphabet_files[0].read_text(encoding="utf-8").splitlines() if alphabet_files else []
    unpacked = Path(tempfile.mkdtemp(dir=scratch))
    groups = collections.defaultdict(list)
    for split in splits:
        shards = sorted(folder.glob(f"*-{split['name']}.*-of-*"))
        if not shards or len(shards) != len(split["shardLengths"]):
            raise UserError(f"{folder} lacks files of its {split['name']} split")
        for shard in shards:
            for number, record in enumerate(_records(shard)):
                features = tf_example_pb2.Example.FromString(record).features.feature
                if "image" not in features or "label" not in features:
                    raise UserError(
                        f"{folder} needs the features image and label; it has {', '.join(features)}"
                    )
                label = features["label"].int64_list.value[0]
                if label < 0:  # An unlabelled test split.
                    continue
                name = names[label] if names else str(label)
                if alphabets:  # Omniglot's classes are known by alphabet and position.
                    alphabet, position = (
                        features[key].int64_list.value[0] for key in ("alphabet", "alphabet_char_id")
                    )
                    name = f"{alphabets[alphabet]}/character{position + 1:02}"
                path = unpacked / f"{shard.name}-{number}"
                path.write_bytes(features["image"].bytes_list.value[0])
                groups[split["name"], name].append(path)
    return dict(groups)
