"""Each benchmark format, written small in its real layout, must give the same store as class folders."""

import functools
import hashlib
import http.server
import io
import json
import os
import pickle
import shutil
import struct
import sys
import tarfile
import threading
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
from helpers import open_data, source
from PIL import Image

from lapid_jax.config import load_config
from lapid_jax.data import tfds
from lapid_jax.data.archives import Spool
from lapid_jax.data.classes import benchmark_classes, benchmarks
from lapid_jax.data.images import ImageShape
from lapid_jax.data.pickles import load_pickle
from lapid_jax.data.tree import Tree
from lapid_jax.errors import UserError
from lapid_jax.problems import PROBLEMS

SHAPE = ImageShape(32, 3)


@functools.cache
def pixels(label):
    return np.random.default_rng(list(label.encode())).integers(0, 256, (2, 32, 32, 3), np.uint8)


def png(array):
    Image.fromarray(array).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def stacked(labels):
    return np.concatenate([pixels(label) for label in labels]), np.repeat(np.arange(len(labels)), 2)


def everything(splits):
    return sorted(label for labels in splits.values() for label in labels)


def class_folders(root, splits):
    for label in everything(splits):
        for top, image in zip(("train", "test"), pixels(label), strict=True):
            put(root / top / label / "x.JPEG", png(image))


def archived(kind):
    def write(root, splits):
        class_folders(root / "wrapper", splits)
        shutil.make_archive(root / "data", kind, root, "wrapper")
        shutil.rmtree(root / "wrapper")

    return write


def archive_beside_half_of_it(root, splits):
    archived("zip")(root, splits)
    class_folders(root, {"val": splits["val"]})


def cub(root, splits):
    for label in everything(splits):
        for index, image in enumerate(pixels(label)):
            put(root / "CUB_200_2011/images" / label / f"{index}.jpg", png(image))
        put(root / "segmentations" / label / "0.png", png(np.zeros((4, 4), np.uint8)))


def csv_lists(root, splits):
    for split, labels in splits.items():
        rows = [
            (f"{label}{index}.jpg", label, image)
            for label in labels
            for index, image in enumerate(pixels(label))
        ]
        for name, _, image in rows:
            put(root / "images" / name, png(image))
        (root / f"{split}.csv").write_text(
            "class_name,image_name\n" + "".join(f"{r[1]},{r[0]}\n" for r in rows)
        )


def mini_cache(root, splits):
    for split, labels in splits.items():
        content = {
            "image_data": stacked(labels)[0],
            "class_dict": {n: [2 * i, 2 * i + 1] for i, n in enumerate(labels)},
        }
        put(root / f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl", pickle.dumps(content, 5))


def category_split(root, splits):
    for split, labels in splits.items():
        images, numbers = stacked(labels)
        content = {
            "data": images,
            "labels": list(numbers),
            "catname2label": {n: i for i, n in enumerate(labels)},
        }
        put(
            root / f"miniImageNet_category_split_{split.replace('train', 'train_phase_train')}.pickle",
            pickle.dumps(content, 2),
        )
    put(root / "miniImageNet_category_split_train_phase_test.pickle", b"never read")


def numbered_pickles(root, splits):
    for split, labels in splits.items():
        images, numbers = stacked(labels)
        put(root / f"FC100_{split}.pickle", pickle.dumps({b"data": images, b"labels": numbers.tolist()}))
        put(root / f"CIFAR_FS_{split}.pickle", b"never read")


def few_shot_npz(root, splits):
    for split, labels in splits.items():
        images, numbers = stacked(labels)
        np.savez(root / f"few-shot-{split}.npz", features=images, targets=numbers)


def tiered(root, splits):
    for split, labels in splits.items():
        images, numbers = stacked(labels)
        np.savez(root / f"{split}_images.npz", images=images[..., ::-1])
        put(
            root / f"{split}_labels.pkl",
            pickle.dumps({"label_specific" if split == "val" else "labels": numbers}),
        )


def opencv_pngs(label):
    """As `cv2.imencode` gives them: a column of bytes each."""
    return [np.frombuffer(png(image), np.uint8)[:, None] for image in pixels(label)]


def tiered_pngs(root, splits):
    """Ren et al.'s `compress` and `save_cache`, in their tar."""
    for split, labels in splits.items():
        encoded = [column for label in labels for column in opencv_pngs(label)]
        put(root / f"tiered-imagenet/{split}_images_png.pkl", pickle.dumps(encoded, 2))
        numbers = np.repeat(np.arange(len(labels), dtype=np.int32), 2)
        content = {
            "label_specific": numbers,
            "label_general": numbers // 20,
            "label_specific_str": list(labels),
            "label_general_str": {0: "a kind"},
        }
        put(root / f"tiered-imagenet/{split}_labels.pkl", pickle.dumps(content, 2))
    shutil.make_archive(root / "tiered-imagenet", "tar", root, "tiered-imagenet")
    shutil.rmtree(root / "tiered-imagenet")


def tar_bytes(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tarred:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tarred.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def imagenet_tar(root, splits):
    """A tar for each class in one tar. A class that is not wanted must not even be opened."""
    classes = {
        f"{label}.tar": tar_bytes({f"{label}_{n}.JPEG": png(image) for n, image in enumerate(pixels(label))})
        for label in everything(splits)
    }
    put(root / "ILSVRC2012_img_train.tar", tar_bytes({"n00000001.tar": b"never read", **classes}))


def ravis_lists(archived):
    """His names count a class's files in the order of their numbers, which is not that of their names."""

    def write(root, splits):
        for split, labels in splits.items():
            rows = "".join(f"{label}{place:08}.jpg,{label}\n" for label in labels for place in (1, 3))
            put(root / f"{split}.csv", f"filename,label\n{rows}".encode())
            for label in labels:
                images = {9: pixels(label)[0], 10: pixels("other")[0], 100: pixels(label)[1]}
                files = {f"{label}_{number}.JPEG": png(image) for number, image in images.items()}
                for name, content in ({f"../{label}.tar": tar_bytes(files)} if archived else files).items():
                    put(Path(os.path.normpath(root / "train" / label / name)), content)

    return write


def torchmeta(kind):
    """What each of Torchmeta's `download` methods leaves."""

    def write(root, splits):
        for split, labels in splits.items():
            with h5py.File(
                root / ("data.hdf5" if kind in ("cifar", "omniglot") else f"{split}_data.hdf5"), "a"
            ) as file:
                for number, label in enumerate(labels):
                    if kind == "pixels":
                        file[f"datasets/{label}"] = pixels(label)
                    elif kind == "cifar":
                        file[f"coarse{number % 3}/{label}"] = pixels(label)
                    elif kind == "omniglot":
                        file[f"images_background/{label}"] = 255 - pixels(label)
                    else:
                        name = label if kind == "encoded" else f"thing {number}, in words"
                        array = file.create_dataset(f"datasets/{name}", (2,), h5py.vlen_dtype(np.uint8))
                        array[0], array[1] = map(np.squeeze, opencv_pngs(label))
            put(root / f"{split}_labels.json", json.dumps(labels).encode())

    return write


def caltech_birds2011(root, splits):
    """Written by tensorflow-datasets itself, with the labels as its builder makes them."""
    import tensorflow_datasets
    from tensorflow_datasets.core.utils import gcs_utils

    features = tensorflow_datasets.features

    class CaltechBirds2011(tensorflow_datasets.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tensorflow_datasets.core.Version("0.1.1")

        def _info(self):
            kinds = {
                "image": features.Image(),
                "label": features.ClassLabel(num_classes=200),
                "label_name": features.Text(),
            }
            return tensorflow_datasets.core.DatasetInfo(builder=self, features=features.FeaturesDict(kinds))

        def _split_generators(self, downloads):
            return {split: self._generate_examples(half) for half, split in enumerate(("train", "test"))}

        def _generate_examples(self, half):
            for label in everything(splits):
                number, name = label.split(".")
                yield (
                    label,
                    {
                        "image": io.BytesIO(png(pixels(label)[half])),
                        "label": int(number) - 1,
                        "label_name": name.lower(),
                    },
                )

    # It would otherwise ask Google's bucket for the data set's description.
    with mock.patch.object(gcs_utils, "_is_gcs_disabled", True):
        CaltechBirds2011(data_dir=root, file_format="array_record").download_and_prepare(
            download_config=tensorflow_datasets.download.DownloadConfig(try_download_gcs=False)
        )


def cifar(binary):
    def write(root, splits):
        names, folder = everything(splits), root / "cifar-100"
        images, numbers = stacked(names)
        rows = images.transpose(0, 3, 1, 2).reshape(-1, 3072)
        for half, split in enumerate(("train", "test")):
            if binary:
                put(
                    folder / f"{split}.bin",
                    np.column_stack([numbers * 0, numbers, rows])[half::2].astype(np.uint8).tobytes(),
                )
            else:
                put(
                    folder / split,
                    pickle.dumps({"data": rows[half::2], "fine_labels": numbers[half::2].tolist()}),
                )
        put(folder / "fine_label_names.txt", "\n".join(names).encode())
        put(folder / "meta", pickle.dumps({"fine_label_names": names}))
        shutil.make_archive(folder, "gztar", root, folder.name)
        shutil.rmtree(folder)

    return write


def prepared(kind):
    def write(root, splits):
        from array_record.python.array_record_module import ArrayRecordWriter
        from tensorflow_datasets.proto import tf_example_pb2

        names, records = everything(splits), []
        for image, number in zip(*stacked(names), strict=True):
            example = tf_example_pb2.Example()
            example.features.feature["image"].bytes_list.value.append(png(image))
            example.features.feature["label"].int64_list.value.append(number)
            records.append(example.SerializeToString())
        put(root / "1.0.0/label.labels.txt", "\n".join(names).encode())
        put(
            root / "1.0.0/dataset_info.json",
            json.dumps({"splits": [{"name": "train", "shardLengths": ["200"]}]}).encode(),
        )
        shard = root / f"1.0.0/set-train.{kind}-00000-of-00001"
        if kind == "tfrecord":
            put(shard, b"".join(struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records))
        else:
            writer = ArrayRecordWriter(str(shard), "group_size:1")
            for record in records:
                writer.write(record)
            writer.close()

    return write


@pytest.mark.parametrize(
    ("name", "write"),
    [
        *[
            ("cifar_fs", w)
            for w in (
                class_folders,
                archived("zip"),
                cifar(True),
                prepared("tfrecord"),
                prepared("array_record"),
            )
        ],
        *[
            ("fc100", w)
            for w in (
                archived("gztar"),
                archive_beside_half_of_it,
                cifar(False),
                numbered_pickles,
                few_shot_npz,
            )
        ],
        *[("mini_imagenet", w) for w in (csv_lists, mini_cache, category_split, few_shot_npz)],
        *[
            ("mini_imagenet", w)
            for w in (imagenet_tar, ravis_lists(False), ravis_lists(True), torchmeta("pixels"))
        ],
        *[("tiered_imagenet", w) for w in (tiered, tiered_pngs, imagenet_tar, torchmeta("in words"))],
        *[("cub", w) for w in (cub, torchmeta("encoded"), caltech_birds2011)],
        ("cifar_fs", torchmeta("cifar")),
        ("omniglot", torchmeta("omniglot")),
    ],
)
def test_every_form_gives_the_same_classes(name, write, tmp_path):
    write(tmp_path, benchmarks()[name])
    for split, held in open_data(name, str(tmp_path), SHAPE).items():
        found = {
            held.images[start : start + count].tobytes()
            for start, count in zip(held.starts, held.counts, strict=True)
        }
        expected = [
            sorted(pixels(label), key=lambda x: hashlib.sha256(x).digest())
            for label in benchmarks()[name][split]
        ]
        assert found == {np.stack(images).tobytes() for images in expected}


def test_class_lists_are_disjoint_and_of_the_published_sizes():
    sizes = {name: [len(set(labels)) for labels in splits.values()] for name, splits in benchmarks().items()}
    assert sizes["cifar_fs"] == sizes["mini_imagenet"] == [64, 16, 20] and sizes["tiered_imagenet"] == [
        351,
        97,
        160,
    ]
    assert all(len(set(everything(splits))) == sum(sizes[name]) for name, splits in benchmarks().items())


def test_a_missing_class_or_path_is_named(tmp_path):
    class_folders(tmp_path, {"all": everything(benchmarks()["fc100"])[1:]})
    with pytest.raises(UserError, match=r"lacks 1 class\(es\) of fc100: apple"):
        open_data("fc100", str(tmp_path), SHAPE)
    with pytest.raises(UserError, match="nowhere does not exist"):
        open_data("fc100", str(tmp_path / "nowhere"), SHAPE)
    with pytest.raises(UserError, match=r"image-net\.org"):
        source("mini_imagenet").prepare(SHAPE)


def test_mini_imagenet_takes_600_a_class_from_imagenets_tree(tmp_path):
    class_folders(tmp_path, splits := benchmarks()["mini_imagenet"])
    for index in range(610):
        put(
            tmp_path / "train" / splits["test"][0] / f"n{index}.JPEG",
            png(np.array([[index % 256, index // 256]], np.uint8)),
        )
    assert open_data("mini_imagenet", str(tmp_path), SHAPE)["test"].counts.tolist() == [600] + [2] * 19


@pytest.mark.parametrize(
    ("write", "other"), [(imagenet_tar, True), (ravis_lists(False), False), (mini_cache, False)]
)
def test_a_mini_imagenet_of_other_images_is_marked(write, other, tmp_path):
    write(tmp_path, benchmarks()["mini_imagenet"])
    config = load_config(
        "mini_imagenet",
        {"data.path": tmp_path, "data.image_size": 32, "episode.shots": 1, "episode.queries": 1},
    )
    assert PROBLEMS["classification"](config).protocol["other_images"] == other


@pytest.mark.parametrize(
    ("write", "most"),
    [(archived("zip"), 0), (archived("tar"), 0), (archived("gztar"), 1), (prepared("tfrecord"), 0)],
)
def test_no_image_gets_a_file_of_its_own(write, most, tmp_path):
    write(tmp_path / "data", benchmarks()["fc100"])
    (tmp_path / "scratch").mkdir()
    found = benchmark_classes("fc100", Tree.scan(tmp_path / "data"), Spool(tmp_path / "scratch"))
    assert len(found.splits["train"]) == 60 and len(list(tmp_path.glob("scratch/**/*"))) == most


def test_a_python_2_pickle(tmp_path):
    # {"data": np.array([255, 128], np.uint8)}, with its bytes as Python 2 strings.
    put(
        tmp_path / "old",
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02\x85"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\xff\x80tbs.",
    )
    assert load_pickle(tmp_path / "old")["data"].tolist() == [255, 128]


def test_a_pickle_never_runs_its_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content, reason in [(Trap(), "mkdir"), (np.array([1, "a"], object), "array of object")]:
        put(tmp_path / "bad.pkl", pickle.dumps({"data": content}))
        with pytest.raises(UserError, match=reason):
            load_pickle(tmp_path / "bad.pkl")
    assert not (tmp_path / "ran").exists()


def test_download_is_checked_and_leaves_nothing_half_written(tmp_path, monkeypatch):
    from tensorflow_datasets.core.download import checksums

    assert all(url in checksums.get_all_url_infos() for urls in tfds.DOWNLOADS.values() for url in urls)
    cifar(True)(tmp_path / "served", benchmarks()["fc100"])
    archive = tmp_path / "served/cifar-100.tar.gz"
    info, whole = checksums.compute_url_info(archive), archive.read_bytes()
    monkeypatch.setenv("LAPID_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        monkeypatch.setitem(tfds.DOWNLOADS, "fc100", (url,))
        monkeypatch.setattr(checksums, "get_all_url_infos", lambda: {url: info})
        try:
            archive.write_bytes(whole[:-100])
            with pytest.raises(UserError, match="checksum"):
                source("fc100").prepare(SHAPE)
            assert not list((tmp_path / "cache/downloads").glob("*/*"))
            archive.write_bytes(whole)
            source("fc100").prepare(SHAPE)
        finally:
            server.shutdown()
    assert len(open_data("fc100", "", SHAPE)["train"].names) == 60
    assert "tensorflow" not in sys.modules
