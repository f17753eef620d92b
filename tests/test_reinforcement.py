import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lapid_jax.config import load_config
from lapid_jax.models.perceptron import init_perceptron
from lapid_jax.problems.environments import ENVIRONMENTS, Environment, roll_out, surrogate
from lapid_jax.problems.reinforcement import reinforcement
from lapid_jax.report import report
from lapid_jax.training import runtime, train
from lapid_jax.training.feed import Feed
from lapid_jax.training.plan import outer_optimizer
from lapid_jax.training.step import compile_steps, initial_state
from lapid_jax.weights import split

KEY = jax.random.key(0)
SMALL = {"model.hidden": (16,), "episode.shots": 10, "episode.queries": 10, "train.meta_batch": 6}


def constant_policy(mean, log_std):
    return {
        "layer1/kernel": jnp.zeros((2, len(mean))),
        "layer1/bias": jnp.array(mean),
        "log_std": jnp.full(len(mean), log_std),
    }


def test_policy_gradient_matches_the_closed_form():
    # One action a ~ N(μ, σ²) with reward −a²: the mean is −μ² − σ², and the variance 4μ²σ² + 2σ⁴.
    bandit = Environment(
        lambda *keys: ((), jnp.zeros(2)), lambda key, state, a: ((), jnp.zeros(2), -(a[0] ** 2), False), 1, 1
    )
    mean, std = 0.7, 0.5
    params = constant_policy([mean], np.log(std))
    gradient = jax.grad(surrogate)(params, roll_out(bandit, params, KEY, KEY, 400_000))
    expected = np.array([2 * mean, 2 * std**2]) / np.sqrt(4 * mean**2 * std**2 + 2 * std**4)
    np.testing.assert_allclose([gradient["layer1/bias"][0], gradient["log_std"][0]], expected, rtol=0.03)


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_an_observation_may_have_any_shape(shape):
    size = np.prod(shape, dtype=int)

    def world(form):
        seen = jnp.arange(size).reshape(form)
        return Environment(
            lambda *keys: ((), seen), lambda key, state, a: ((), seen + a[0], a[0], False), 1, 3
        )

    params = init_perceptron(KEY, [size, 1]) | {"log_std": jnp.zeros(1)}
    shaped, flat = (roll_out(world(form), params, KEY, KEY, 4) for form in (shape, (-1,)))
    chex.assert_trees_all_equal(shaped, flat)


def test_navigation_clips_actions_and_ends_at_the_goal():
    world = ENVIRONMENTS["navigation"]
    (_, goal), _ = world.reset(KEY, KEY)
    straight = roll_out(world, constant_policy((goal * 2).tolist(), -13.0), KEY, KEY, 1)
    assert straight.alive.sum() == 5
    assert float(straight.rewards.sum()) == pytest.approx(-2 * np.linalg.norm(goal), abs=1e-4)
    rushed = roll_out(world, constant_policy([9.0, -9.0], -13.0), KEY, KEY, 1)
    np.testing.assert_allclose(rushed.observations[3, 0], [0.3, -0.3], atol=1e-6)


@pytest.mark.parametrize("rule", ["sgd", "lapid", "modgrad"])
def test_each_step_improves_the_surrogate_within_its_kl_limit(rule):
    config = load_config("navigation", SMALL | {"rule.name": rule})
    problem = reinforcement(config)
    search, outer, feed = (
        problem.loss,
        outer_optimizer(config, problem),
        Feed(problem.tasks["train"], KEY, 6, 1, "auto"),
    )
    weights, fixed = split(problem.init(KEY), set())
    steps, state = (
        compile_steps(outer, feed),
        runtime.replicate(initial_state(weights, fixed, outer, 4, None)),
    )

    @jax.jit
    def change(old, new, number):
        experience, _ = search.collect(old, jax.random.key_data(jax.random.fold_in(KEY, number)))
        before, after = (
            (mean, jnp.exp(log_std))
            for mean, log_std in (search.distribution(w, experience) for w in (old, new))
        )
        kl = (
            jnp.log(after[1] / before[1])
            + (before[1] ** 2 + (before[0] - after[0]) ** 2) / (2 * after[1] ** 2)
            - 0.5
        )
        gain = search.loss(search.distribution(old, experience), experience) - search.loss(
            search.distribution(new, experience), experience
        )
        return experience.final.mean(kl.sum(-1)), gain

    for step in range(4):
        old = jax.tree.map(np.array, state.weights)
        state = steps(state, feed.stage(step), fixed, step + 1)
        kl, gain = np.mean([change(old, jax.device_get(state.weights), 6 * step + n) for n in range(6)], 0)
        assert 0 < kl <= 0.01 + 1e-6 and gain > 0


def test_updates_past_the_trained_one_forget_the_rules_memory():
    def returns(rule):
        problem = reinforcement(
            load_config("navigation", SMALL | {"rule.name": rule, "rule.learning_rate": 0.05})
        )
        return jax.jit(lambda: problem.outputs(problem.init(KEY), jax.random.key_data(KEY), True))()

    # A PID's first step is a plain one.
    np.testing.assert_allclose(returns("pid"), returns("sgd"), rtol=1e-4)


def test_a_short_run_learns_and_reports(tmp_path, drawn):
    changes = {"rule.name": "sgd", "train.steps": 30, "eval.episodes": 20, "eval.val_episodes": 10}
    results = train(load_config("navigation", SMALL | changes), tmp_path)
    assert (
        len(results["per_step"]) == 4
        and results["per_step"][0] < results["per_step"][1] == results["return"] > -45
    )
    assert "return" in report([tmp_path])
    paths, lines = np.load(tmp_path / "inspection.npz"), drawn["trajectories"][1].lines
    np.testing.assert_allclose(lines[0].get_xydata(), paths["before"][1, :, 0])
    np.testing.assert_allclose(lines[-1].get_xydata(), paths["after"][1, :, -1])
