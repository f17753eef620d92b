import json
import shutil
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ROOT, assert_same_run, final_arrays, flags, open_data, tiny, write_classes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lapid_jax
from lapid_jax import adapt, cli, memory, run_folder
from lapid_jax.config import NAMED, load_config, override
from lapid_jax.data.images import ImageShape
from lapid_jax.errors import UserError
from lapid_jax.outer.descent import Descent
from lapid_jax.outer.estimation import MetaGradient
from lapid_jax.problems import PROBLEMS, Outcome, Problem, Tasks
from lapid_jax.report import report
from lapid_jax.report.summary import describe
from lapid_jax.training import evaluate, export, load_trained, plan, runtime, train
from lapid_jax.training.feed import Feed
from lapid_jax.training.scoring import stream_key
from lapid_jax.training.step import MAX_STRAIN, compile_steps, initial_state, take_step
from lapid_jax.weights import split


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
    weights, tasks = (
        load_trained(finished_run).models(jax.eval_shape(problem.init, jax.random.key(0)))[0],
        problem.tasks["test"],
    )
    outputs, draw, scores = (
        jax.jit(lambda task: problem.outputs(weights, task, True)),
        jax.jit(tasks.draw),
        [],
    )
    for number in range(51):
        task = tasks.load(tasks.store, draw(jax.random.fold_in(stream_key(0, "test"), number)))
        scores.append(np.mean(np.argmax(outputs(task), -1) == task.query_labels, -1))
    np.testing.assert_allclose(results["per_step"], np.mean(scores, 0), atol=1e-6)
    np.testing.assert_allclose(results["episode_scores"], np.array(scores)[:, -1], atol=1e-6)
    assert results["ci95"] == pytest.approx(1.96 * np.std(np.array(scores)[:, -1], ddof=1) / np.sqrt(51))


def test_a_running_tensorboard_follows_a_resumed_run(copied_run):
    watcher = EventAccumulator(str(copied_run / "tensorboard")).Reload()
    shutil.rmtree(copied_run / "checkpoints/40")
    train(tiny({"train.steps": 50}), copied_run)
    logged = [(x["step"], pytest.approx(x["loss"])) for x in run_folder.read_metrics(copied_run)]
    for reader in (watcher, EventAccumulator(str(copied_run / "tensorboard"))):
        assert [(e.step, e.value) for e in reader.Reload().Scalars("loss")] == logged and len(logged) == 10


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


def toy_machinery(loss, weights, meta_batch=1, task_slice=0, fixed=(), **settings):
    """An optimizer, a feed, a state and the fixed weights, around `loss(weights, uniform_number)`."""
    outer = Descent(**settings).on(MetaGradient(lambda w, task, _: (loss(w, task), Outcome(task))))
    feed = Feed(Tasks(jax.random.uniform), jax.random.key(0), meta_batch, task_slice, "auto")
    moving, still = split(weights, set(fixed))
    return (
        outer,
        feed,
        runtime.replicate(initial_state(moving, still, outer, 40, np.zeros(meta_batch))),
        still,
    )


def toy_steps(loss, meta_batch, task_slice=0, **settings):
    outer, feed, state, fixed = toy_machinery(
        lambda w, x: loss(w["rule"], x), {"rule": jnp.ones(())}, meta_batch, task_slice, **settings
    )
    return jax.device_get(compile_steps(outer, feed)(state, feed.stage(0), fixed, 40))


def test_the_outer_step_is_optaxs_adamw_with_clipping_and_cosine_decay():
    def loss(weights, task=None):
        return jnp.sum(jnp.sin(weights["backbone"]) * jnp.arange(4.0)) + weights["rule"].sum() ** 2

    weights = {"backbone": jnp.ones((2, 4)), "rule": jnp.ones((2, 2))}
    settings = {"learning_rate": 0.1, "final_learning_rate": 0.02, "weight_decay": 0.3, "clip_norm": 2.0}
    outer, feed, state, fixed = toy_machinery(loss, weights, **settings)
    rate = optax.cosine_decay_schedule(0.1, 40, alpha=0.2)
    adamw = optax.adamw(rate, weight_decay=0.3, mask={"backbone": True, "rule": False})
    expected = adapt(loss, weights, optax.chain(optax.clip_by_global_norm(2.0), adamw), 40)
    chex.assert_trees_all_close(
        compile_steps(outer, feed)(state, feed.stage(0), fixed, 40).weights, expected, atol=1e-4
    )


def test_one_program_takes_the_steps_of_runs_with_different_rates():
    def loss(w, x):
        return (w - x) ** 2

    outer, feed, state, fixed = toy_machinery(lambda w, x: loss(w["rule"], x), {"rule": jnp.ones(())}, 2)

    def run(rate, staged):
        start = state._replace(hyperparameters=state.hyperparameters | {"learning_rate": rate})
        return jax.lax.fori_loop(
            0, 40, lambda step, s: take_step(outer, s, fixed, feed.batch(staged, step)), start
        )

    state, rates = jax.device_get(state), [0.003, 0.03]
    together = feed.compile(jax.vmap(run, (0, None)))(np.float32(rates), feed.stage(0)).weights["rule"]
    alone = [toy_steps(loss, 2, learning_rate=rate).weights["rule"] for rate in rates]
    np.testing.assert_allclose(together, alone, rtol=1e-5)
    assert abs(alone[0] - alone[1]) > 0.1


def test_fixed_weights_cost_a_step_nothing():
    def cost(size):
        weights = {"backbone": jnp.ones(size), "rule": jnp.ones(())}
        outer, feed, state, fixed = toy_machinery(
            lambda w, x: (w["rule"] * w["backbone"][0] - x) ** 2, weights, fixed=["backbone"]
        )
        program = compile_steps(outer, feed).lower(state, feed.stage(0), fixed, 1).compile()
        return program.cost_analysis()["flops"], program.memory_analysis().output_size_in_bytes

    assert cost(10) == cost(1_000_000)


def test_fixed_weights_stay_as_they_began_and_are_stored_once(finished_run, tmp_path):
    changes = {"model.init_from": finished_run, "model.fixed": "backbone/block[12]/*", "eval.models": 2}
    train(tiny(changes), tmp_path)
    before, after = (load_trained(run).arrays for run in (finished_run, tmp_path))
    same = {name.split("/")[3] for name in before if np.array_equal(before[name], after[name])}
    assert same == {"block1", "block2"}
    stored = final_arrays(tmp_path)
    assert [name for name in stored if name.endswith("block1/kernel")] == ["fixed/backbone/block1/kernel"]
    whole = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-whole"))
    shutil.rmtree(tmp_path / "checkpoints/40")
    train(tiny(changes), tmp_path)
    assert_same_run(tmp_path, whole)


def test_the_accelerators_path_trains_the_same_run(tmp_path, monkeypatch):
    short, programs, lower = {"train.steps": 3}, [], plan.compile_steps

    def recording(outer, feed):
        def lowered(*args):
            programs.append((program := lower(outer, feed).lower(*args)).as_text())
            return program

        return SimpleNamespace(lower=lowered)

    monkeypatch.setattr(plan, "compile_steps", recording)
    scores = [
        train(tiny(short | {"backend": name}), tmp_path / name)["per_step"] for name in ("cpu", "accelerator")
    ]
    assert "stablehlo.convolution" not in programs[0] and "inlineable" in programs[0]
    # Three tasks under `vmap` make each convolution a grouped one.
    assert "feature_group_count = 3" in programs[-1]
    chex.assert_trees_all_close(
        final_arrays(tmp_path / "cpu"), final_arrays(tmp_path / "accelerator"), atol=2e-4, rtol=2e-3
    )
    np.testing.assert_allclose(*scores, atol=0.007)


def test_a_result_counts_its_skipped_steps(tmp_path, capsys):
    def loss(weights, task, progress):
        return jnp.where(task < 0.3, jnp.nan, 1) * weights["backbone"] ** 2, Outcome(task)

    PROBLEMS["flaky"] = lambda config, seen, splits: Problem(
        "zero",
        False,
        dict.fromkeys(splits, Tasks(jax.random.uniform)),
        lambda key: {"backbone": jnp.ones(()), "rule": {}},
        loss,
        lambda weights, task, every_step: jnp.zeros(1),
        lambda output, task: output,
    )
    changes = {
        "problem": "flaky",
        "rule.steps": 0,
        "train.steps": 100,
        "train.meta_batch": 1,
        "train.log_every": 30,
    }
    results = train(override({}, changes), tmp_path)
    draws = jax.vmap(lambda n: jax.random.uniform(jax.random.fold_in(stream_key(0, "train"), n)))(
        np.arange(100)
    )
    assert results["skipped_steps"] == np.sum(draws < 0.3) > 20
    said = f"skipped {results['skipped_steps']} of 100 training steps"
    assert said in describe(results) and said in report([tmp_path])


def test_a_result_says_what_made_it(finished_run):
    results = run_folder.read_json(finished_run / "results.json")
    assert (results["method"], results["backbone"], results["skipped_steps"]) == (
        "LA-PID",
        "conv4 (filters=8)",
        0,
    )
    for versions in results["versions"].values():
        assert (versions["lapid_jax"], versions["jax"]) == (lapid_jax.__version__, jax.__version__)


def test_diverged_episodes_of_a_classifier_are_counted(copied_run):
    results = evaluate(copied_run, {"rule.noise": 1e30})
    assert results["diverged"] == 51 and results["accuracy"] == 0
    assert "diverged in 51" in describe(results)


def test_other_rules_on_a_runs_weights_do_not_take_their_methods_names(copied_run):
    assert evaluate(copied_run, {"rule.name": "sgd", "model.adapt": "head/*"})["method"].startswith(
        "LA-PID, scored with model.adapt=('head/*',), rule.name=sgd"
    )
    for change in ({"model.adapt": "backbone/*,head/*"}, {"rule.learning_rate": 0.5}, {"rule.name": "alfa"}):
        with pytest.raises(UserError, match=f"{next(iter(change))} cannot change"):
            evaluate(copied_run, change)


def test_evaluating_again_leaves_every_stored_result(copied_run):
    path = copied_run / "results.json"
    run_folder.write_json(path, run_folder.read_json(path) | {"hardware": "8 × another"})
    before = path.read_bytes()
    assert evaluate(copied_run)["hardware"] == "1 × cpu"
    assert path.read_bytes() == before and not (copied_run / "evaluations").exists()


@pytest.mark.parametrize("finished", [True, False])
def test_an_edited_config_is_refused(finished, copied_run):
    path = copied_run / "config.json"
    path.write_text(path.read_text().replace("leaky_relu", "gelu"))
    if not finished:
        (copied_run / "results.json").unlink()
    for use in (load_trained, lambda run: train(tiny({"model.activation": "gelu"}), run)):
        with pytest.raises(UserError, match=r"trained with model.activation='leaky_relu'"):
            use(copied_run)


def test_parts_of_init_from_that_are_not_used_are_named(finished_run, tmp_path, caplog):
    changes = {"model.init_from": finished_run, "train.steps": 0, "model.head": "zero", "rule.terms": "pi"}
    results = train(tiny(changes), tmp_path / "run")
    assert results["started_afresh"] == ["head", "rule"] and "did not use the head or rule" in describe(
        results
    )
    assert "another rule.terms" in caplog.text
    with pytest.raises(UserError, match=r"needs model.activation=leaky_relu"):
        train(tiny(changes | {"model.activation": "gelu"}), tmp_path / "other")


@pytest.mark.parametrize("count", [4, 20])
def test_a_folder_from_another_domain_is_scored_whole(count, copied_run, tmp_path):
    data = write_classes(tmp_path / "other", [f"class{number}" for number in range(count)])
    results = evaluate(copied_run, {"data.name": "folder", "data.path": data})
    assert (results["protocol"]["classes"], results["protocol"]["images"]) == (count, 3 * count)
    assert results["pixel_nearest_neighbour"] == 1  # Each class kept its own images.


def test_work_is_sliced_and_recomputed_until_it_fits(tmp_path, monkeypatch, caplog):
    """The machine here has a byte less than each plan needs, until the third."""
    config, planned, real = (
        tiny({"train.steps": 2, "backend": "accelerator", "rule.steps": 5, "rule.name": "sgd"}),
        [],
        memory.planned_bytes,
    )
    roomy = train(config, tmp_path / "roomy")
    monkeypatch.setattr(memory, "planned_bytes", lambda program: planned.append(real(program)) or planned[-1])
    monkeypatch.setattr(
        memory, "device_bytes", lambda sharing=None: planned[:2][-1] - 1 if planned else 10**9
    )
    with caplog.at_level("INFO"):
        tight = train(config, tmp_path / "tight")
    assert (
        planned[0] > planned[1] > planned[2]
        and "1 task(s) at a time" in caplog.text
        and "recomputing" in caplog.text
    )
    np.testing.assert_allclose(tight["per_step"], roomy["per_step"], atol=0.007)


def test_scoring_takes_fewer_tasks_at_once_or_is_refused(copied_run, monkeypatch):
    plans = iter([10**15, 0, 10**15])
    monkeypatch.setattr(memory, "planned_bytes", lambda program: next(plans))
    stored = run_folder.read_json(copied_run / "results.json")["per_step"]
    np.testing.assert_allclose(
        evaluate(copied_run, {"backend": "accelerator"})["per_step"], stored, atol=0.007
    )
    with pytest.raises(UserError, match=r"scoring needs .* lower data\.image_size"):
        evaluate(copied_run)


def test_a_folder_with_no_step_is_free(finished_run, tmp_path):
    run_folder.write_json(tmp_path / "config.json", run_folder.stored_form(tiny({"model.filters": 999})))
    train(tiny(), tmp_path)
    assert_same_run(tmp_path, finished_run)


def test_a_url_is_not_taken_for_a_folder(finished_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for command in (
        ["train", "--workdir"],
        ["reproduce", "table1", "--quick", "--workdir"],
        ["export", str(finished_run)],
        ["evaluate"],
        ["report"],
        ["report", str(finished_run), "--output"],
    ):
        assert cli.main([*command, "s3://bucket/run"]) == 1
        assert "s3:// is not supported" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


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

    def loss(weights, task):
        return sum(jnp.vdot(w, slopes) for w in jax.tree.leaves(weights))

    outer, feed, state, fixed = toy_machinery(loss, weights, muon=5.0, learning_rate=0.1)
    moved = compile_steps(outer, feed)(state, feed.stage(0), fixed, 1).weights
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
    results = train(config, tmp_path / "run")
    assert results["accuracy"] > 0.6
    moved = shutil.copytree(data, tmp_path / "moved")
    assert evaluate(tmp_path / "run", {"data.path": moved})["protocol"] == results["protocol"]
    write_classes(data, "abcdefghij", count=4)
    with pytest.raises(UserError, match="data has changed"):
        train(config, tmp_path / "run")
    before = (tmp_path / "run/results.json").read_text()
    evaluate(tmp_path / "run")
    assert (tmp_path / "run/results.json").read_text() == before and any(
        tmp_path.glob("run/evaluations/results-data-*.json")
    )


@pytest.mark.parametrize("name", NAMED)
def test_named_configs_load(name):
    expected = "domains" if name.startswith("predict") else name
    assert load_config(str(ROOT / "configs" / f"{name}.py")).data.name == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config.train.step=3", "did you mean 'train.steps'"),
        ("--config.train.steps=many", "whole number"),
        ("--config.train.steps=1.5", "whole number"),
        ("--config.episode.ways=1", "at least 2"),
        ("--config.train.learning_rate=nan", "finite"),
        ("--config.rule.kd=0", "nothing in this run uses rule.kd"),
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
        ("--config.data.image_size=1024", "lower data.image_size"),
        (
            "--config=cifar_fs --config.data.path=. --config.data.image_size=1024 --config.episode.shots=999",
            "one task needs",
        ),
        ("--config.model.filters=100000", "model.filters"),
        ("--config.train.meta_batch=100000", "lower train.meta_batch"),
        (
            "--config=sinusoid --config.episode.shots=1000 --config.model.hidden=99999 "
            "--config.train.meta_batch=99999 --config.train.task_slice=99999",
            "a training step needs",
        ),
        ("--config.model.fixed=blok1/*", "matches none"),
        ("--config.model.norm=frozen", "model.init_from"),
        ("--config.model.init_from=runs/typo", "does not exist"),
    ],
)
def test_mistakes_get_one_line_and_leave_the_folder_usable(arguments, message, tmp_path, capsys):
    assert cli.main(["train", *arguments.split(), "--workdir", str(tmp_path)]) == 1
    error = capsys.readouterr().err.strip().splitlines()
    assert message in error[-1] and "Traceback" not in "".join(error)
    assert not (tmp_path / "config.json").exists()
