import runpy
import sys

import pytest
from helpers import ROOT, flags, write_classes

from lapid_jax import cli, extend, run_folder

EXAMPLES = ROOT / "examples"
CONFIGS = sorted(path.stem for path in EXAMPLES.glob("own_*.py") if "get_config" in path.read_text())
SCRIPTS = sorted({path.stem for path in EXAMPLES.glob("*.py")} - {*CONFIGS, "own_photos"})


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_run_and_their_checks_hold(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "nnx_model":  # It uses JAX's private names, so it can lag behind the newest JAX.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    path = EXAMPLES / f"{name}.py"
    assert "assert " in path.read_text() or "check(" in path.read_text()
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("name", CONFIGS)
def test_config_files_train_a_model_that_adapts(name, tmp_path):
    short = ["--config.eval.episodes=30", "--config.eval.val_episodes=4"]
    short += ["--config.train.steps=10", "--config.rule.name=sgd"] * (name == "own_environment")
    assert cli.main(["train", f"--config={EXAMPLES / name}.py", *short, f"--workdir={tmp_path}"]) == 0
    results = run_folder.read_json(tmp_path / "results.json")
    before, after = results["per_step"][0], results[results["metric"]]
    assert {"accuracy": after > 0.9, "return": after > before}.get(results["metric"], after < before / 2)


def test_own_photos(finished_run, tmp_path, monkeypatch):
    folders = [write_classes(tmp_path / name, ["cat", "dog"]) for name in ("labelled", "unsorted")]
    monkeypatch.setattr(
        sys, "argv", ["own_photos.py", *map(str, [*folders, tmp_path / "sorted", finished_run])]
    )
    runpy.run_path(str(EXAMPLES / "own_photos.py"))
    assert [len(list(tmp_path.glob(f"sorted/{name}/{name}/*"))) for name in ("cat", "dog")] == [3, 3]


def test_a_new_rule_trains_evaluates_and_predicts(tmp_path, capsys):
    file, run = tmp_path / "mine.py", tmp_path / "run"
    file.write_text((EXAMPLES / "new_rule.py").read_text())
    train = ["train", f"--config={file}", *flags({"extra.limit": 2}), f"--workdir={run}"]
    assert cli.main(train) == 0
    results = run_folder.read_json(run / "results.json")
    assert results["accuracy"] > 0.45 and results["config"]["extra"] == {"limit": 2}

    # A run folder never runs code by itself.
    del extend.RULES["soft_clip"]
    assert cli.main(["evaluate", str(run)]) == 1
    assert "add --config FILE.py" in capsys.readouterr().err
    assert cli.main(["evaluate", str(run), f"--config={file}"]) == 0
    assert run_folder.read_json(run / "results.json") == results and not (run / "evaluations").exists()
    photos, queries = (write_classes(tmp_path / f"photos{n}", ["cat", "dog"], seed=n) for n in (0, 1))
    assert cli.main(["predict", str(run), f"--config={file}", f"--support={photos}", str(queries)]) == 0
    assert "dog" in capsys.readouterr().out

    file.write_text(file.read_text().replace("optax.trace(0.9)", "optax.trace(0.5)"))
    assert cli.main(train) == 1
    assert "other code" in capsys.readouterr().err
