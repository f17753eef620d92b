import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import LAPID, assert_same_run, final_arrays, run, tiny

from lapid_jax import adapt, estimators, pid
from lapid_jax.config import load_config
from lapid_jax.errors import UserError
from lapid_jax.problems import PROBLEMS
from lapid_jax.training import train

HORIZON, WINDOW = 6, 2
WEIGHTS = {"start": jnp.array([0.5, -1.0]), "log_rate": jnp.array(-2.5)}
TASK = jnp.array([1.0, 2.0])


def height(point, task):
    return jnp.sum(jnp.array([1.0, 2.0]) * (point - task) ** 2)


def advance(weights, inner, task, first, steps):
    tx = pid(jnp.exp(weights["log_rate"]))
    return adapt(lambda point: height(point, task), inner[0], tx, steps, state=inner[1], return_state=True)


UNROLL = estimators.Unroll(
    HORIZON,
    lambda weights, task: (weights["start"], pid(1.0).init(weights["start"])),
    advance,
    lambda weights, inner, task: height(inner[0], task),
)


def loss_after(steps, weights):
    return height(
        adapt(lambda point: height(point, TASK), weights["start"], pid(jnp.exp(weights["log_rate"])), steps),
        TASK,
    )


def summed_over(outer_steps, estimator, key):
    """Of one task in the first place, which runs to the horizon."""

    def step(state, key):
        estimate, state = estimator.estimate(UNROLL, WEIGHTS, state, TASK[None], key)
        return state, estimate.gradient

    _, gradients = jax.lax.scan(
        step, estimator.init(UNROLL, WEIGHTS, TASK[None]), jax.random.split(key, outer_steps)
    )
    return jax.tree.map(lambda values: values.sum(0), gradients)


@pytest.mark.parametrize(
    ("estimator", "outer_steps", "ends"),
    [
        (estimators.evolution(1e-3), 1, [6]),
        (estimators.evolution(1e-3, pairs=3), 1, [6]),
        (estimators.persistent(WINDOW, 1e-3), 3, [2, 4, 6]),
        (estimators.persistent(WINDOW, 1e-3), 6, [2, 4, 6] * 2),
    ],
)
def test_a_random_estimators_mean_is_the_exact_gradient(estimator, outer_steps, ends, float64):
    keys = jax.random.split(jax.random.key(0), 20_000)
    samples = jax.jit(jax.vmap(lambda key: summed_over(outer_steps, estimator, key)))(keys)
    exact = jax.grad(lambda weights: sum(loss_after(end, weights) for end in ends))(WEIGHTS)
    for name, values in samples.items():
        error = values.std(0) / np.sqrt(len(keys))
        assert (np.abs(values.mean(0) - exact[name]) < 3 * error).all()
        assert (error < 0.03 * optax.tree.norm(exact)).all()


def test_exact_and_one_whole_window_give_the_gradient():
    expected = jax.grad(lambda weights: loss_after(HORIZON, weights))(WEIGHTS)
    for estimator in (estimators.exact(), estimators.truncated(HORIZON)):
        chex.assert_trees_all_close(summed_over(1, estimator, jax.random.key(0)), expected, rtol=1e-5)


def test_truncated_windows_carry_the_state_and_cut_the_gradient():
    def by_hand(weights):
        inner, total = UNROLL.start(weights, TASK), 0
        for first in range(0, HORIZON, WINDOW):
            inner = advance(weights, inner, TASK, first, WINDOW)
            total, inner = total + height(inner[0], TASK), jax.lax.stop_gradient(inner)
        return total

    ours = summed_over(3, estimators.truncated(WINDOW), jax.random.key(0))
    chex.assert_trees_all_close(ours, jax.grad(by_hand)(WEIGHTS), rtol=1e-5)


def test_places_finish_at_different_times_and_give_up_a_diverged_task():
    estimator, tasks = estimators.truncated(WINDOW), jnp.ones((4, 2)).at[3].set(jnp.nan)
    state, steps = estimator.init(UNROLL, WEIGHTS, tasks), []
    for number in range(3):
        estimate, state = estimator.estimate(UNROLL, WEIGHTS, state, tasks, jax.random.key(0))
        tasks = jnp.full((4, 2), 5.0 + number)
        steps.append(state.step.tolist())
    assert steps == [[2, 2, 0, 0], [4, 0, 2, 2], [0, 2, 4, 4]] and state.task[:, 0].tolist() == [1, 6, 5, 5]
    assert np.isfinite(optax.tree.norm(estimate.gradient))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64])
def test_evolution_refuses_weights_that_would_bias_it(dtype):
    with pytest.raises(TypeError, match="float32 or float64"):
        weights = optax.tree.cast(WEIGHTS, dtype)
        estimators.evolution().estimate(UNROLL, weights, None, TASK[None], jax.random.key(0))


def test_reptile_points_from_the_end_to_the_start():
    gradient = summed_over(1, estimators.reptile(), jax.random.key(0))
    end = advance(WEIGHTS, UNROLL.start(WEIGHTS, TASK), TASK, 0, HORIZON)[0]
    chex.assert_trees_all_close(gradient, {"start": WEIGHTS["start"] - end, "log_rate": 0.0}, atol=1e-6)


@pytest.mark.parametrize("name", ["glyphs", "sinusoid"])
def test_a_problem_in_parts_has_the_same_loss_and_gradient(name, float64):
    changes = {"rule.noise": 0.01, "rule.steps": 2, "rule.proximal": 0.5}
    config = (
        tiny(changes | {"model.filters": 3, "data.augment": True})
        if name == "glyphs"
        else load_config(name, changes)
    )
    problem = PROBLEMS[config.problem](config)
    tasks, unroll = problem.tasks["train"], problem.unroll
    task = jax.device_put(tasks.load(tasks.store, tasks.draw(jax.random.key(1))))

    def in_parts(weights):
        inner = jax.lax.fori_loop(
            0, 2, lambda n, x: unroll.advance(weights, x, task, n, 1), unroll.start(weights, task)
        )
        return unroll.loss(weights, inner, task)

    weights = jax.jit(problem.init)(jax.random.key(0))
    ours, whole = (
        jax.jit(jax.value_and_grad(loss, has_aux=True))(weights)
        for loss in (in_parts, lambda w: problem.loss(w, task, 0.0))
    )
    chex.assert_trees_all_close(ours, whole, rtol=1e-5, atol=1e-8)


SHORT = {
    "rule.steps": 4,
    "train.meta_batch": 3,
    "train.steps": 7,
    "train.checkpoint_every": 4,
    "model.hidden": 8,
    "eval.episodes": 4,
}


@pytest.mark.parametrize("name", ["truncated", "persistent", "evolution"])
def test_a_run_resumes_exactly_and_is_the_same_on_two_devices(name, tmp_path):
    changes = SHORT | {"estimator.name": name} | ({} if name == "evolution" else {"estimator.window": 2})
    train(config := load_config("sinusoid", changes), tmp_path / "whole")
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/7")
    train(config, resumed)
    assert_same_run(resumed, tmp_path / "whole")
    flags = [f"--config.{key}={value}" for key, value in changes.items()]
    run([*LAPID, "train", "--config=sinusoid", *flags, f"--workdir={tmp_path}/two"], JAX_NUM_CPU_DEVICES="2")
    chex.assert_trees_all_close(final_arrays(tmp_path / "two"), final_arrays(resumed), rtol=0.02, atol=2e-3)


@pytest.mark.parametrize(("preset", "title"), [("imaml", "iMAML"), ("reptile", "Reptile")])
def test_imaml_and_reptile_learn_where_to_start(preset, title, tmp_path):
    def score(steps):
        changes = {
            "rule.learning_rate": 0.01,
            "train.steps": steps,
            "train.meta_batch": 5,
            "eval.episodes": 100,
        }
        if preset == "imaml":  # Such small steps come near the minimum only under a stronger pull.
            changes["rule.proximal"] = 2.0
        return train(load_config("sinusoid", changes, [preset]), tmp_path / str(steps))

    trained = score(2000)
    assert trained["method"] == title and trained["mse"] < 0.6 * score(0)["mse"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"estimator.name": "reptile"}, "cannot train a learned rule"),
        ({"adjoint.name": "implicit", "rule.proximal": 1}, "cannot train a learned rule"),
        ({"adjoint.name": "implicit", "rule.name": "sgd"}, "needs a rule.proximal"),
        ({"estimator.name": "truncated", "estimator.window": 2}, "must divide"),
        ({"estimator.name": "evolution", "adjoint.name": "mixed"}, "uses adjoint.name"),
        ({"estimator.name": "reptile", "rule.name": "sgd", "model.adapt": ("*/bias",)}, "only what adapts"),
        ({"estimator.sigma": 0.1}, "uses estimator.sigma"),
    ],
)
def test_settings_that_could_not_learn_are_refused(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(load_config("sinusoid", changes), tmp_path)
