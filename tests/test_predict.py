import csv
import itertools
import os
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import open_data, picture, tiny, write_classes
from PIL import Image

from lapid_jax import cli
from lapid_jax.data.images import ImageShape
from lapid_jax.errors import UserError
from lapid_jax.predict import learn
from lapid_jax.predict.predictor import DEFAULT_WEIGHTS, pretrained_features
from lapid_jax.training import export, load_trained, train

downloads = pytest.mark.skipif(
    not os.environ.get("LAPID_TEST_DOWNLOADS"), reason="LAPID_TEST_DOWNLOADS is not set"
)
NAMES = ["=cmd()", "a, b", "$x^{", "猫"]


def glyph_task(shots):
    split = open_data("glyphs", "", ImageShape(16, 1))["test"]
    classes = [split.images[start : start + 40] for start in split.starts[: len(shots)]]
    support = {name: images[:count] for name, images, count in zip(split.names, classes, shots, strict=False)}
    return support, np.concatenate([images[-20:] for images in classes]), np.repeat(np.arange(len(shots)), 20)


@pytest.mark.parametrize("paper", [False, True])
def test_any_number_of_unequal_classes_and_independent_queries(paper, finished_run, tmp_path):
    if paper:
        train(tiny(presets=["paper", "meta_sgd"]), tmp_path)
    support, queries, labels = glyph_task([3, 20, 5, 4, 6])
    predictor = learn(support, tmp_path if paper else finished_run)
    probabilities = predictor.probabilities(queries)
    assert np.mean(probabilities.argmax(1) == labels) > 0.4
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    for one in (queries[77], jnp.asarray(queries[77]), Image.fromarray(queries[77, ..., 0])):
        np.testing.assert_allclose(predictor.probabilities(one), probabilities[[77]], atol=1e-6)
    np.testing.assert_allclose(predictor.probabilities(iter(queries[::-1])), probabilities[::-1], atol=1e-6)


def test_queries_are_read_as_they_are_needed(finished_run):
    support, queries, _ = glyph_task([2, 2])
    assert next(learn(support, finished_run).classify(itertools.cycle(queries))).label in support


def test_command_line(finished_run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "support", NAMES)
    write_classes(tmp_path / "queries", NAMES, count=1)
    picture(0).save("=photo.JPG")
    export(finished_run, "model.safetensors")
    shutil.make_archive("support", "zip", ".", "support")
    options = ["--output", "out.csv", "--sheet", "sheet.png"]
    assert (
        cli.main(
            ["predict", "model.safetensors", "--support", "support.zip", *options, "queries", "=photo.JPG"]
        )
        == 0
    )
    lines = list(csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8").splitlines()))
    assert list(lines[0]) == ["path", "label", "probability"]
    assert [line["label"] for line in lines] == ["$x^{", "'=cmd()", "a, b", "猫", "'=cmd()"]
    assert lines[-1]["path"] == "./=photo.JPG" and Image.open("sheet.png").width > 500

    (tmp_path / "queries/broken.png").write_text("broken")
    capsys.readouterr()
    assert cli.main(["predict", str(finished_run), "--support", "support", "queries"]) == 1
    printed = capsys.readouterr()
    assert "queries/broken.png" in printed.err and len(printed.out.splitlines()) == 5

    before = (tmp_path / "out.csv").read_text(encoding="utf-8")
    assert (
        cli.main(
            [
                "predict",
                str(finished_run),
                "--support",
                "support",
                "--output",
                "out.csv",
                "queries/broken.png",
            ]
        )
        == 1
    )
    assert (tmp_path / "out.csv").read_text(encoding="utf-8") == before

    (tmp_path / "mine.csv").write_text("name,price\n")
    photo = "support/猫/3_0.png"
    for mistake, reason in [
        (["--sheet", photo], "not a contact sheet"),
        (["--output", photo], ".csv"),
        (["support.zip"], "unpack"),
        (["gone"], "gone does not"),
        (["support/猫"], "make up the class 猫"),
        (list(map(str, tmp_path.glob("support/a, b/*"))), "make up the class a, b"),
        (["--output", "mine.csv"], "mine.csv exists"),
    ]:
        assert cli.main(["predict", "--support", "support", *mistake, "queries"]) == 1
        assert reason in capsys.readouterr().err


def test_bad_support_sets_are_named(finished_run, tmp_path):
    image = np.zeros((4, 4), np.uint8)
    for support, reason in [
        ({"a": [image]}, "two classes"),
        ({"a": [image], "b": []}, "no images: b"),
        ({"a": image, "b": "gone.png"}, "gone.png"),
        (["cat", "dog"], "one folder of class folders"),
    ]:
        with pytest.raises(UserError, match=reason):
            learn(support, finished_run)
    with pytest.raises(UserError, match="not a run folder"):
        learn({"a": image, "b": image}, tmp_path)


def torch_resnet(source, images):
    """The standard ResNet, run straight from the downloaded tensors."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    t, f = load_file(hf_hub_download(source, "model.safetensors")), torch.nn.functional

    def layer(x, conv, norm, stride=1):
        x = f.conv2d(x, t[f"{conv}.weight"], None, stride, t[f"{conv}.weight"].shape[-1] // 2)
        return f.batch_norm(
            x, *(t[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        )

    x = f.max_pool2d(layer(images, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({name[:8] for name in t if name.startswith("layer")}):
        depth, stride = 2 + (f"{block}.conv3.weight" in t), 2 if block[-1] == "0" and block[5] > "1" else 1
        y = x
        for n in range(1, depth + 1):
            y = layer(
                y.relu() if n > 1 else y,
                f"{block}.conv{n}",
                f"{block}.bn{n}",
                stride if n == depth - 1 else 1,
            )
        if f"{block}.downsample.0.weight" in t:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return x.mean((2, 3))


@downloads
@pytest.mark.parametrize("source", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", DEFAULT_WEIGHTS])
def test_pretrained_features_match_pytorch(source):
    torch = pytest.importorskip("torch")
    pixels = np.stack([np.asarray(picture(seed, 224)) for seed in range(2)])
    images = (
        torch.tensor((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
        .float()
        .permute(0, 3, 1, 2)
    )
    if source.startswith("timm"):
        expected = torch_resnet(source, images).numpy()
    else:
        expected = (
            pytest.importorskip("transformers")
            .Dinov2Model.from_pretrained(source)(images)
            .pooler_output.detach()
            .numpy()
        )
    features = pretrained_features(source)[1](pixels)
    assert np.linalg.norm(features - expected) < 1e-4 * np.linalg.norm(expected)


@downloads
def test_no_run_is_needed_and_a_local_folder_serves(tmp_path):
    from huggingface_hub import hf_hub_download

    support = write_classes(tmp_path / "support", NAMES, count=1)
    shutil.copy(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), tmp_path)
    for weights in (None, tmp_path):
        assert [p.label for p in learn(support, weights=weights).classify(support)] == sorted(NAMES)


@downloads
def test_pretrained_weights_start_a_run_and_mark_it(tmp_path):
    from huggingface_hub import hf_hub_download

    from lapid_jax.data.classes import benchmarks
    from lapid_jax.models.pretrained import load_pretrained

    source = "timm/resnet18.a1_in1k"
    data = write_classes(
        tmp_path / "data", [name for names in benchmarks()["mini_imagenet"].values() for name in names]
    )
    changes = {
        "model.name": "resnet18",
        "model.filters": 0,
        "model.init_from": source,
        "model.norm": "frozen",
    }
    changes |= {
        "data.path": data,
        "model.adapt": "head/*",
        "train.steps": 1,
        "episode.shots": 1,
        "train.learn_init": False,
        "eval.episodes": 2,
    }
    protocol = train(tiny(changes, name="mini_imagenet"), tmp_path / "run")["protocol"]
    assert protocol["contaminated"] and protocol["pretrained"] == source
    assert hf_hub_download(source, "model.safetensors", revision=protocol["pretrained_revision"])
    stem = load_pretrained(source).weights["backbone"]["stem"]["kernel"]
    np.testing.assert_array_equal(load_trained(tmp_path / "run").arrays["best/0/backbone/stem/kernel"], stem)
