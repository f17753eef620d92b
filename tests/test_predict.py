import csv
import itertools
import shutil
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import downloads, open_data, picture, tiny, write_classes
from PIL import Image

from lapid_jax import cli
from lapid_jax.data.images import ImageShape
from lapid_jax.errors import UserError
from lapid_jax.learners.encoder import Encoder
from lapid_jax.models.pretrained import load_pretrained
from lapid_jax.predict import Predictor, learn
from lapid_jax.predict.models import DEFAULT_WEIGHTS
from lapid_jax.training import export, load_trained, train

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
    write_classes(tmp_path / "queries", NAMES, count=1, seed=1)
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
    assert list(lines[0]) == ["path", "label", "probability", "runner_up", "runner_up_probability", "match"]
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
        (["support/猫"], "example of the class 猫"),
        (list(map(str, tmp_path.glob("support/a, b/*"))), "example of the class a, b"),
        (["--output", "mine.csv"], "mine.csv exists"),
    ]:
        assert cli.main(["predict", "--support", "support", *mistake, "queries"]) == 1
        assert reason in capsys.readouterr().err


def test_bad_support_sets_are_named(finished_run, tmp_path):
    image = np.zeros((4, 4), np.uint8)
    for support, reason in [
        ({"a": [image]}, "two classes"),
        ({"a": [image], "b": []}, "no images: b"),
        ({"a": image, "b": image}, "same picture has two labels"),
        ({"a": image, "b": "gone.png"}, "gone.png"),
        ([image, image], "must be folders"),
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
        norm = load_pretrained(source).weights["backbone"]["norm"]
        expected = (expected - norm["bias"]) / norm["scale"]  # A readout leaves those out.
    features = Encoder(load_pretrained(source), ["4x1" if source.startswith("timm") else "12cls"])(pixels)[
        :, 0
    ]
    # They are kept in float16.
    assert np.linalg.norm(features - expected / np.linalg.norm(expected, axis=1, keepdims=True)) < 1e-3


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
    protocol = train(tiny(changes, ["lapid"], name="mini_imagenet"), tmp_path / "run")["protocol"]
    assert protocol["contaminated"] and protocol["pretrained"] == source
    assert hf_hub_download(source, "model.safetensors", revision=protocol["pretrained_revision"])
    stem = load_pretrained(source).weights["backbone"]["stem"]["kernel"]
    np.testing.assert_array_equal(load_trained(tmp_path / "run").arrays["best/0/backbone/stem/kernel"], stem)


@pytest.fixture
def predict(finished_run, tmp_path, monkeypatch, capsys):
    """The command's exit status, its rows as `(label, probability, path)`, and its messages."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        status = cli.main(["predict", str(finished_run), *arguments])
        printed = capsys.readouterr()
        return status, [tuple(line.split()) for line in printed.out.splitlines()[1:]], printed.err

    return command


def test_a_query_is_never_its_own_example(predict):
    write_classes(Path("set/train"), ["cat", "dog"])
    shutil.copytree(write_classes(Path("set/test"), ["cat", "dog"], seed=1), "copies")
    alone = predict("--support=set/train", "set/test")[1]
    assert predict("--support=set", "set/test")[:2] == (0, alone)
    assert [row[:2] for row in predict("--support=set", "copies")[1]] == [row[:2] for row in alone]
    shutil.copy("set/train/dog/1_0.png", "copies/picked.png")
    assert ("dog", "example", "copies/picked.png") in predict("--support=set/train", "copies")[1]
    status, _, said = predict("--support=set/train", "set/train")
    assert status == 1 and "every image to classify is an example" in said
    shutil.copytree("set/test/cat", "set/train/holiday")
    status, _, said = predict("--support=set/train", "set/train/holiday/0_0.png")
    assert status == 1 and "example of the class holiday" in said


def test_corrected_output_is_never_lost_and_teaches_the_next_round(predict):
    write_classes(Path("support"), ["=cat", "dog"])
    write_classes(Path("first"), ["=cat", "dog", "bird"], seed=1)
    write_classes(Path("second"), ["=cat", "dog", "bird"], seed=2)
    command = ["--support=support", "--output=out/labels.csv", "first"]
    assert predict(*command)[0] == predict(*command)[0] == 0
    lines = Path("out/labels.csv").read_text().splitlines()
    rows = [(path, "bird" if "bird" in path else label, *rest) for path, label, *rest in csv.reader(lines)]
    corrected = "".join(";".join(row) + "\r\n" for row in rows).encode("utf-16")
    Path("out/labels.csv").write_bytes(corrected)
    status, _, said = predict(*command)
    assert status == 1 and "may hold corrections" in said and Path("out/labels.csv").read_bytes() == corrected
    status, rows, said = predict("--support=support", "--support=out/labels.csv", "second")
    assert status == 0 and "=cat (6), bird (3), dog (6)" in said
    assert [label for label, _, _ in rows] == [path.split("/")[1] for _, _, path in rows]


def test_an_edit_or_a_signal_in_the_middle_leaves_nothing_of_ours(predict, monkeypatch):
    write_classes(Path("support"), ["cat", "dog"])
    write_classes(Path("queries"), ["cat"], seed=1)
    classify, command = Predictor.details, ["--support=support", "--output=out/labels.csv", "queries"]

    def meanwhile(event):
        def disturbed(*arguments):
            yield from classify(*arguments)
            event()

        monkeypatch.setattr(Predictor, "details", disturbed)
        return predict(*command)[0], [path.read_text() for path in Path("out").iterdir()]

    assert meanwhile(lambda: signal.raise_signal(signal.SIGTERM)) == (143, [])
    assert meanwhile(lambda: Path("out/labels.csv").write_text("mine")) == (1, ["mine"])


def test_twelve_bit_images_give_the_clean_answers(predict):
    for seed, folder in enumerate(("support", "queries")):
        for path in write_classes(Path(folder), ["cat", "dog"], seed=seed).glob("*/*"):
            grey = np.asarray(Image.open(path).convert("L")) // (1 + 4 * (path.parent.name == "dog"))
            Image.fromarray(grey).save(path)
            Path("deep", path.parent).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.rint(grey * (4095 / 255)).astype(np.uint16)).save("deep" / path)
    clean, deep = (predict(f"--support={top}support", f"{top}queries")[1] for top in ("", "deep/"))
    assert [row[:2] for row in deep] == [row[:2] for row in clean] and len(clean) == 6


@downloads
@pytest.mark.parametrize(
    ("source", "change", "reason"),
    [
        ("timm/resnet18.a1_in1k", {"layer1.0.se.fc1.weight": (4, 64)}, "would not use: layer1.0.se"),
        ("timm/resnet18.a1_in1k", {"layer1.0.conv2.weight": (64, 2, 3, 3)}, "not its widths"),
        (DEFAULT_WEIGHTS, {"embeddings.register_tokens": (1, 4, 384)}, "would not use: embeddings.register"),
    ],
)
def test_weights_of_a_related_network_are_refused(source, change, reason, tmp_path):
    from huggingface_hub import hf_hub_download

    tensors = safetensors.numpy.load_file(hf_hub_download(source, "model.safetensors"))
    changed = tensors | {name: np.zeros(shape, np.float32) for name, shape in change.items()}
    safetensors.numpy.save_file(changed, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=reason):
        load_pretrained(str(tmp_path))
    with pytest.raises(UserError, match="is a resnetblur50"):
        load_pretrained("timm/resnetblur50.bt_in1k")
