"""Times each rule, backbone, form of data and command on an input and on one ten times its size.

python benchmarks/scaling.py [rules] [backbones] [data] [commands]
"""

import io
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from tensorflow_datasets.proto import tf_example_pb2

import lapid_jax
from lapid_jax import run_folder
from lapid_jax.config import load_config
from lapid_jax.data.images import ImageShape
from lapid_jax.data.sources import SOURCES, Division, Given
from lapid_jax.learners.classifier import Classifier
from lapid_jax.models import BACKBONES
from lapid_jax.rules import RULES

CLASSES = 20
RANDOM = np.random.default_rng(0)


def seconds(function, *arguments):
    return timeit.timeit(lambda: function(*arguments), number=1)


def compiled_seconds(function, *shapes):
    arguments = jax.tree.map(lambda x: jnp.asarray(RANDOM.uniform(0, 0.01, x.shape), x.dtype), shapes)
    compiled = jax.jit(function).lower(*arguments).compile()
    return min(timeit.repeat(lambda: jax.block_until_ready(compiled(*arguments)), number=1, repeat=3))


def rules(scratch):
    """The meta-gradient through 5 steps, on 100,000 parameters in four kernels."""

    def of_rule(name, scale):
        rule = RULES.build(load_config(changes={"rule.name": name}))
        params = [jnp.zeros((250 * scale, 100))] * 4

        def loss(params):
            return sum(jnp.mean(jnp.sin(kernel)) for kernel in params)

        def meta_loss(params, learned):
            return loss(lapid_jax.adapt(loss, params, rule.optimizer(learned)))

        learned = jax.eval_shape(rule.init, jax.random.key(0), params)
        return compiled_seconds(jax.grad(meta_loss, (0, 1)), params, learned)

    return {name: lambda scale, name=name: of_rule(name, scale) for name in RULES}


def backbones(scratch):
    """The features of 25 images of 32 pixels, or 28 for the transformer."""

    def of_backbone(name, scale):
        size = 28 if name == "dinov2_small" else 32
        model = Classifier.from_config(load_config(changes={"model.name": name, "data.image_size": size}))
        weights = jax.eval_shape(lambda key: model.init(key, 5)["backbone"], jax.random.key(0))
        images = jnp.zeros((25 * scale, size, size, model.shape.channels))
        return compiled_seconds(lambda w, x: model.encode(w, model.prepare(25500 * x)), weights, images)

    return {name: lambda scale, name=name: of_backbone(name, scale) for name in BACKBONES}


def pixels(count, size=32):
    return RANDOM.integers(0, 256, (CLASSES, count // CLASSES, size, size, 3), np.uint8)


def class_folders(folder, count, size=32):
    for label, images in enumerate(pixels(count, size) if not folder.exists() else ()):
        (folder / f"c{label}").mkdir(parents=True)
        for index, image in enumerate(images):
            Image.fromarray(image).save(folder / f"c{label}" / f"{label}_{index}.jpg")
    return folder


def data(scratch):
    """The first reading of 3,000 images of 32 pixels."""
    shape = ImageShape(32, 3)

    def folders(count):
        return class_folders(scratch / f"folders{count}", count)

    def archive(count):
        return shutil.make_archive(scratch / f"archive{count}", "zip", folders(count))

    def lists(count):
        folder = shutil.copytree(folders(count), scratch / f"lists{count}")
        rows = [f"{file.name},{file.parent.name}" for file in folder.glob("*/*")]
        (folder / "train.csv").write_text("\n".join(["filename,label", *rows]))
        return folder

    def cifar_binary(count):
        (folder := scratch / f"binary{count}").mkdir()
        labels = np.repeat(np.arange(CLASSES, dtype=np.uint8), count // CLASSES)
        np.column_stack([labels, labels, pixels(count).reshape(count, -1)]).tofile(folder / "train.bin")
        (folder / "fine_label_names.txt").write_text("\n".join(f"c{label}" for label in range(CLASSES)))
        return folder

    def pickled(count):
        rows = {f"c{label}": part.tolist() for label, part in enumerate(np.split(np.arange(count), CLASSES))}
        (file := scratch / f"pickle{count}/mini-imagenet-cache-train.pkl").parent.mkdir()
        file.write_bytes(pickle.dumps({"image_data": np.concatenate(pixels(count)), "class_dict": rows}))
        return file

    def tfrecord(count):
        (folder := scratch / f"tfrecord{count}").mkdir()
        splits = [{"name": "train", "shardLengths": [count]}]
        (folder / "dataset_info.json").write_text(json.dumps({"splits": splits}))
        with (folder / "set-train.tfrecord-00000-of-00001").open("wb") as shard:
            for index, image in enumerate(np.concatenate(pixels(count))):
                Image.fromarray(image).save(encoded := io.BytesIO(), "JPEG")
                example = tf_example_pb2.Example()
                example.features.feature["image"].bytes_list.value.append(encoded.getvalue())
                example.features.feature["label"].int64_list.value.append(index % CLASSES)
                shard.write(struct.pack("<Q4x", example.ByteSize()) + example.SerializeToString() + bytes(4))
        return folder

    def npz(count):
        """Only benchmarks come in this form, so it has FC100's numbers of classes."""
        (folder := scratch / f"npz{count}").mkdir()
        for split, classes in {"train": 60, "val": 20, "test": 20}.items():
            labels = np.repeat(np.arange(classes), count // 100)
            images = np.concatenate(pixels(len(labels)))
            np.savez(folder / f"few-shot-{split}.npz", features=images, targets=labels)
        return folder

    def read(form):
        name = "fc100" if form is npz else "folder"
        return lambda scale: seconds(SOURCES[name](str(form(3000 * scale))).open, shape, Division())

    def again(scale):
        return read(folders)(scale)

    def arrays(scale):
        return seconds(Given("arrays", dict(enumerate(pixels(3000 * scale)))).open, shape, Division())

    forms = {
        form.__name__: read(form) for form in (folders, archive, lists, cifar_binary, pickled, tfrecord, npz)
    }
    return forms | {"arrays": arrays, "folders, from the cache": again}


def commands(scratch):
    """Whole processes with the default config, and a warm compilation cache."""

    def lapid(*arguments):
        command = [sys.executable, "-m", "lapid_jax", *map(str, arguments)]
        started = time.perf_counter()
        subprocess.run(command, cwd=scratch, check=True, capture_output=True)
        return time.perf_counter() - started

    def warm(*arguments):
        lapid(*arguments)
        return lapid(*arguments)

    def predict(scale, *model):
        support, queries = class_folders(scratch / "support", 40, 256), scratch / f"queries{scale}"
        arguments = ["predict", *model, "--support", support, class_folders(queries, 60 * scale, 256)]
        return (warm if scale == 1 else lapid)(*arguments)

    def report(scale):
        for index in range(4 * scale):
            folder = shutil.copytree(scratch / "run", scratch / f"many{scale}/{index}")
            for name in (run_folder.CONFIG, run_folder.RESULTS):
                content = run_folder.read_json(folder / name)
                content.get("config", content)["train"]["learning_rate"] = 1 / (index + 1)
                run_folder.write_json(folder / name, content)
        return lapid("report", f"many{scale}")

    lapid("train", "--workdir=run", "--config.train.steps=100")
    return {
        "--help": lambda scale: lapid("--help"),
        "evaluate, 600 episodes": lambda scale: lapid(
            "evaluate", "run", f"--config.eval.episodes={600 * scale}"
        ),
        "predict with a run, 60 images": lambda scale: predict(scale, "run"),
        "predict with pretrained weights, 60 images": predict,
        "report, 4 runs": report,
        "export": lambda scale: lapid("export", "run", f"{scale}.safetensors"),
        "reproduce table1 --dry-run, 1 seed": lambda scale: lapid(
            "reproduce", "table1", "--dry-run", f"--seeds={scale}"
        ),
    }


def main():
    groups = {group.__name__: group for group in (rules, backbones, data, commands)}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LAPID_CACHE"] = str(Path(scratch, "cache"))
        for name in sys.argv[1:] or groups:
            print(
                f"\n{groups[name].__doc__}\n\n| {name.title()} | Seconds | At ten times the size |\n|---|---|---|"
            )
            for label, measure in groups[name](Path(scratch)).items():
                print(f"| {label} | {measure(1):.2g} | {measure(10):.3g} |", flush=True)


if __name__ == "__main__":
    main()
