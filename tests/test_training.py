import json
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_same_run, final_arrays, flags, tiny, write_classes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lapid_jax import cli, run_folder
from lapid_jax.config import NAMED, load_config
from lapid_jax.data.images import ImageShape
from lapid_jax.data.sources import open_data
from lapid_jax.errors import UserError
from lapid_jax.problems import PROBLEMS, Outcome, Problem, Tasks
from lapid_jax.training import evaluate, export, load_trained, runtime, train
from lapid_jax.training.feed import Feed
from lapid_jax.training.scoring import stream_key
from lapid_jax.training.step import MAX_STRAIN, compile_steps, gradient_outer, initial_state
from lapid_jax.training.trained import shapes_of


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "moved")


def test_a_run_learns_and_keeps_its_best_model(finished_run):
    results, log = run_folder.read_json(finished_run / "results.json"), run_folder.read_metrics(finished_run)
    assert [line["step"] for line in log] == list(range(5, 41, 5))
    assert log[-1]["loss"] < log[0]["loss"] and results["accuracy"] > 0.45
    assert results["chosen"][0]["score"] == max(line.get("val_accuracy", 0) for line in log)


def test_the_score_is_the_mean_over_plainly_computed_episodes(finished_run):
    problem, results = PROBLEMS["classification"](tiny()), run_folder.read_json(finished_run / "results.json")
    weights, tasks = load_trained(finished_run).models(shapes_of(problem.init))[0], problem.tasks["test"]
    outputs, draw, scores = (
        jax.jit(lambda task: problem.outputs(weights, task, True)),
        jax.jit(tasks.draw),
        [],
    )
    for number in range(51):
        task = tasks.load(tasks.store, draw(jax.random.fold_in(stream_key(0, "test"), number)))
        scores.append(np.mean(np.argmax(outputs(task), -1) == task.query_labels, -1))
    np.testing.assert_allclose(results["per_step"], np.mean(scores, 0), atol=1e-6)
    assert results["ci95"] == pytest.approx(1.96 * np.std(np.array(scores)[:, -1], ddof=1) / np.sqrt(51))


def test_tensorboard_reads_the_curves(finished_run):
    losses = EventAccumulator(str(finished_run / "tensorboard")).Reload().Scalars("loss")
    assert [(e.step, e.value) for e in losses] == [
        (x["step"], pytest.approx(x["loss"])) for x in run_folder.read_metrics(finished_run)
    ]


def test_a_moved_run_and_its_export_score_the_same(copied_run, tmp_path):
    before = run_folder.read_json(copied_run / "results.json")
    export(copied_run, tmp_path / "model.safetensors")
    assert evaluate(copied_run) == evaluate(tmp_path / "model.safetensors") == before
    with pytest.raises(UserError, match="exists already"):
        export(copied_run, tmp_path / "model.safetensors")


def test_evaluation_with_other_settings_has_its_own_file(copied_run):
    before = (copied_run / "results.json").read_text()
    results = evaluate(copied_run, {"rule.steps": 4, "episode.shots": 3, "episode.ways": 4})
    assert len(results["per_step"]) == 5 and results["accuracy"] > 0.35
    assert [json.loads(path.read_text()) for path in (copied_run / "evaluations").iterdir()] == [results]
    assert (copied_run / "results.json").read_text() == before
    with pytest.raises(UserError, match="settled by training"):
        evaluate(copied_run, {"train.steps": 1})


def test_classes_seen_in_training_or_validation_are_never_scored(copied_run):
    first, second = (open_data("glyphs", "", ImageShape(16, 1), seed)["test"].names for seed in (0, 1))
    protocol = evaluate(copied_run, {"data.split_seed": 1})["protocol"]
    assert (
        protocol["classes"]
        == len(set(first) & set(second))
        == len(second) - protocol["seen_classes_left_out"]
    )


def test_streaming_gives_the_same_run(finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr("lapid_jax.training.feed._WINDOW_BYTES", 50_000)
    train(tiny({"data.placement": "stream"}), tmp_path)
    assert_same_run(tmp_path, finished_run)


def toy_steps(loss, meta_batch, task_slice=0):
    """Three steps' worth of machinery around `loss(weight, uniform_number)`."""
    tasks = Tasks(jax.random.uniform)
    problem = Problem(
        "m", True, {}, None, lambda w, task, _: (loss(w["rule"], task), Outcome(task)), None, None
    )
    outer, feed = (
        gradient_outer(problem.loss, tiny().train),
        Feed(tasks, jax.random.key(0), meta_batch, task_slice, "auto"),
    )
    state = runtime.replicate(initial_state({"rule": jnp.ones(())}, outer))
    return jax.device_get(compile_steps(outer, feed)(state, feed.stage(0), 40))


def test_slices_of_a_meta_batch_change_nothing():
    whole, *sliced = (toy_steps(lambda w, x: (w - x) ** 2, 7, task_slice) for task_slice in (7, 1, 3))
    chex.assert_trees_all_close(whole, *sliced, rtol=1e-5)
    numbers = jax.vmap(lambda n: jax.random.uniform(jax.random.fold_in(jax.random.key(0), n)))(np.arange(280))
    assert whole.tally[1] / 40 == pytest.approx(numbers.mean())


@pytest.mark.parametrize("fault", [lambda w: jnp.nan * w, lambda w: jnp.sqrt(w - w), lambda w: 1e9 * w])
def test_bad_steps_never_reach_the_weights(fault):
    def loss(w, x):
        return jax.lax.cond(x < 0.2, fault, jnp.square, w)

    state = toy_steps(loss, 1)
    assert state.step == 40 and 0 < state.tally[3] < MAX_STRAIN
    assert all(np.isfinite(leaf).all() and np.abs(leaf).max() < 100 for leaf in jax.tree.leaves(state))


def test_persistent_divergence_stops_the_run(tmp_path):
    with pytest.raises(UserError, match="diverged"):
        train(tiny({"rule.name": "sgd", "rule.learning_rate": 1e30}), tmp_path)
    assert all(np.isfinite(array).all() for array in final_arrays(tmp_path).values())
    assert not (tmp_path / "results.json").exists()


def test_pretraining_then_frozen_meta_training(tmp_path):
    changes = {
        "train.batch_size": 16,
        "train.learning_rate": 0.01,
        "train.steps": 600,
        "eval.rates": (1e5, 0.01),
    }
    results = train(tiny(changes, ["baseline++"]), tmp_path / "pre")
    assert results["accuracy"] > 0.6 and results["config"]["rule"]["learning_rate"] == 0.01
    pre = load_trained(tmp_path / "pre").arrays
    assert np.abs(pre["best/0/stats/block2/variance"] - 1).min() > 1e-3
    start = {
        "model.init_from": tmp_path / "pre",
        "model.norm": "frozen",
        "train.learn_init": False,
        "train.steps": 3,
    }
    train(tiny(start), tmp_path / "meta")
    meta = load_trained(tmp_path / "meta").arrays
    for name in ("best/0/stats/block2/variance", "best/0/backbone/block3/kernel"):
        np.testing.assert_array_equal(meta[name], pre[name])
    assert meta["best/0/rule/generator/output_bias"].any()


def test_muon_steps_are_orthogonal_for_kernels_and_adam_elsewhere():
    slopes = np.random.default_rng(0).normal(size=(3, 3, 2, 4)) * np.array([1, 1, 0.1, 0.1])
    weights = {"backbone": {"kernel": jnp.zeros(slopes.shape)}, "rule": jnp.zeros(slopes.shape)}

    def loss(weights, task, progress):
        return sum(jnp.vdot(w, slopes) for w in jax.tree.leaves(weights)), Outcome(task)

    outer = gradient_outer(loss, tiny({"train.muon": 5, "train.learning_rate": 0.1}).train)
    feed = Feed(Tasks(jax.random.uniform), jax.random.key(0), 1, 0, "auto")
    moved = compile_steps(outer, feed)(
        runtime.replicate(initial_state(weights, outer)), feed.stage(0), 1
    ).weights
    np.testing.assert_allclose(moved["rule"], -0.1 * np.sign(slopes), rtol=1e-3)
    left, _, right = np.linalg.svd(slopes.reshape(18, 4), full_matrices=False)
    # Five Newton-Schulz steps bring every singular value to within about a third of 1.
    aligned = left.T @ np.reshape(moved["backbone"]["kernel"], (18, 4)) @ right.T / -0.5
    np.testing.assert_allclose(aligned, np.diag(np.diag(aligned).clip(0.65, 1.3)), atol=1e-4)


def test_random_init_is_scored_without_training(tmp_path):
    results = train(tiny({"train.steps": 0}, ["random_init"]), tmp_path)
    assert results["trained_steps"] == 0 and results["per_step"][0] < 0.5


def test_released_protocol_is_an_ensemble_and_is_labelled(tmp_path, capsys):
    arguments = flags({"train.validate_every": 5, "rule.name": "sgd", "rule.steps": 1})
    assert cli.main(["train", "--preset=released", *arguments, f"--workdir={tmp_path}"]) == 0
    assert "released (classes drawn with replacement), ensemble of 5, transductive" in capsys.readouterr().out
    scores = sorted((line["val_accuracy"] for line in run_folder.read_metrics(tmp_path)), reverse=True)
    assert [model["score"] for model in run_folder.read_json(tmp_path / "results.json")["chosen"]] == scores[
        :5
    ]
    assert cli.main(["evaluate", str(tmp_path), "--config.eval.models=1", "--config.eval.views=2"]) == 0
    assert "replacement), one model, 2 views of each image, transductive" in capsys.readouterr().out


def test_a_folder_run_refuses_changed_data(tmp_path):
    data = write_classes(tmp_path / "data", "abcdefghij")
    config = tiny({"data.path": data, "train.steps": 2, "rule.name": "sgd", "rule.steps": 1}, name="folder")
    assert train(config, tmp_path / "run")["accuracy"] > 0.6
    write_classes(data, "abcdefghij", count=4)
    with pytest.raises(UserError, match="data has changed"):
        train(config, tmp_path / "run")
    before = (tmp_path / "run/results.json").read_text()
    evaluate(tmp_path / "run")
    assert (tmp_path / "run/results.json").read_text() == before and any(
        tmp_path.glob("run/evaluations/*.json")
    )


@pytest.mark.parametrize("name", NAMED)
def test_named_configs_load(name):
    assert load_config(str(ROOT / "configs" / f"{name}.py")).data.name == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config.train.step=3", "did you mean 'train.steps'"),
        ("--config.train.steps=many", "whole number"),
        ("--config.train.steps=1.5", "whole number"),
        ("--config.episode.ways=1", "at least 2"),
        ("--config.train.learning_rate=nan", "finite"),
        ("--config.rule.kd=0", "does not use rule.kd"),
        ("--config.train.final_learning_rate=1", "above train.learning_rate"),
        ("--config.seed", "needs a value"),
        ("--config=omnigot", "did you mean 'omniglot'"),
        ("--config=nowhere.py", "does not exist"),
        ("--preset=mamll", "did you mean 'maml'"),
        ("--config.rule.name=lapd", "did you mean 'lapid'"),
        ("--config=cifar_fs", "data.path"),
        ("--config=cifar_fs --config.data.path=nowhere", "does not exist"),
        ("--config.episode.shots=50", "too few"),
        ("--config.data.image_size=8", "at least 16"),
        ("--config.model.adapt=haed/*", "must match a parameter"),
        ("--config.model.norm=frozen", "model.init_from"),
        ("--config.model.init_from=runs/typo", "does not exist"),
    ],
)
def test_mistakes_get_one_line_and_leave_the_folder_usable(arguments, message, tmp_path, capsys):
    assert cli.main(["train", *arguments.split(), "--workdir", str(tmp_path)]) == 1
    error = capsys.readouterr().err.strip().splitlines()
    assert message in error[-1] and "Traceback" not in "".join(error)
    assert not (tmp_path / "config.json").exists()
