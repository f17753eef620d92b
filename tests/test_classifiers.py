"""What `predict` says of itself, saves and sorts."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, downloads, picture, write_classes

from lapid_jax import cli
from lapid_jax.config import load_config
from lapid_jax.errors import UserError
from lapid_jax.learners.encoder import Encoder
from lapid_jax.predict import learn, load
from lapid_jax.predict.models import SHIPPED
from lapid_jax.training import load_trained, train

RESNET = "timm/resnet18.a1_in1k"
STORED = ROOT / "tests/fixtures/classifiers_1"


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("support"), ["cat", "dog", "emu"], count=4)
    write_classes(Path("queries"), ["cat", "dog", "emu"], count=1, seed=1)


def rows_of(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def test_a_saved_classifier_needs_no_examples_and_replaces_nothing(finished_run, capsys):
    learning = ["predict", str(finished_run), "--support=support", "--save=pets.safetensors"]
    assert cli.main([*learning, "--output=first.csv", "queries"]) == 0
    assert cli.main(learning) == 1 and "exists already" in capsys.readouterr().err
    shutil.rmtree("support")
    assert cli.main(["predict", "pets.safetensors", "--output=second.csv", "queries"]) == 0
    assert rows_of("first.csv") == rows_of("second.csv") and "expect about 100%" in capsys.readouterr().err
    whole = Path("pets.safetensors").read_bytes()
    assert b"0_0.png" not in whole
    Path("cut.safetensors").write_bytes(whole[:-9])
    with pytest.raises(UserError, match="not a whole classifier"):
        load("cut.safetensors")
    with pytest.raises(UserError, match="does not exist"):
        load("gone.safetensors")
    assert cli.main(["predict", "pets.safetensors", "--none-below=9", "queries"]) == 0
    printed, said = capsys.readouterr()
    matches = [float(line.split()[2]) for line in printed.splitlines()[1:]]
    assert matches == pytest.approx([float(row["match"]) for row in rows_of("first.csv")], abs=0.006)
    assert "3 of 3 images" in said and printed.count("(none)") == 3


@pytest.mark.parametrize("name", ["run", pytest.param("resnet", marks=downloads)])
def test_stored_classifiers_give_their_answers(name):
    """Never regenerate these."""
    predictor = load(STORED / f"{name}.safetensors")
    found = predictor.probabilities([picture(seed) for seed in range(4)])
    np.testing.assert_allclose(found, np.loadtxt(STORED / f"{name}.txt"), atol=2e-3)
    assert predictor.classes == ["a", "b"] and predictor.assessment.examples == 4


@downloads
def test_the_loop_of_predicting_and_correcting(monkeypatch, capsys):
    encoded, encode = [], Encoder._in_batches
    monkeypatch.setattr(Encoder, "_in_batches", lambda self, x: encoded.append(len(x)) or encode(self, x))
    monkeypatch.setenv("LAPID_CACHE", "cache")
    Path("support/cat/0_0.png").rename("support/dog/0_0.png")
    picture(7).save("queries/stranger.png")
    command = [
        "predict",
        f"--weights={RESNET}",
        "--support=support",
        "--none-below=0.4",
        "--output=out.csv",
        "queries",
    ]
    assert cli.main(command) == 0
    said, first = capsys.readouterr().err, rows_of("out.csv")
    assert said.count("may be mislabelled") == 1 and "dog/0_0.png may be" in said
    assert [row["label"] for row in first] == ["cat", "dog", "emu", ""] and first[-1]["runner_up"]
    encoded.clear()
    picture(8).save("queries/unseen.png")
    assert cli.main(command) == 0 and encoded == [1] and rows_of("out.csv")[:4] == first


def test_sorting_replaces_nothing_and_stays_in_its_folder(capsys):
    shutil.copy("queries/dog/1_0.png", "queries/0_0.png")
    lines = [
        "queries/cat/0_0.png,cat",
        "queries/0_0.png,cat",
        "queries/emu/2_0.png,../up",
        "queries/dog/1_0.png,",
    ]
    Path("labels.csv").write_text("\n".join(["path,label", *lines]))
    for _ in range(2):
        assert cli.main(["sort", "labels.csv", "sorted"]) == 0
        copies = {path.read_bytes(): path.parent.name for path in Path("sorted").glob("*/*")}
        assert len(list(Path("sorted").glob("*/*"))) == 3
    originals = [Path(line.partition(",")[0]).read_bytes() for line in lines[:3]]
    assert [copies[content] for content in originals] == ["cat", "cat", "_._up"]
    Path("labels.csv").write_text("path,label\nqueries/emu/2_0.png,emu")
    assert cli.main(["sort", "labels.csv", "sorted"]) == 0
    assert "_._up/2_0.png is now labelled emu" in capsys.readouterr().err


@pytest.mark.parametrize(("rule", "config"), [("dinov2_small", "predict"), ("resnet", "predict_resnet")])
def test_a_shipped_rule_is_what_its_config_trains(rule, config):
    shipped = load_trained(SHIPPED / f"{rule}.safetensors").config
    named = load_config(config, {f"data.{key}": shipped.data[key] for key in ("validation", "test")})
    assert shipped.to_dict() == named.to_dict()


@downloads
def test_a_rule_of_your_own_domains():
    for seed, domain in enumerate("abc"):
        write_classes(Path("domains", domain), "xy", count=2, seed=seed)
    changes = {"data.path": "domains", "data.validation": "b", "data.test": "c", "model.copies": 0}
    changes |= {"model.readouts": "3x1,4x1", "episode.ways": 2, "episode.images": 4, "rule.steps": 2}
    changes |= {"train.steps": 2, "train.meta_batch": 1, "eval.episodes": 2, "eval.val_episodes": 1}
    assert train(load_config("predict_resnet", changes), "run")["per_step"][-1] == 1
    assert [found.label for found in learn("support", "run").classify("queries")] == ["cat", "dog", "emu"]
