import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lapid_jax.config import load_config
from lapid_jax.learners.adaptation import Adaptation
from lapid_jax.problems.regression import sinusoid
from lapid_jax.report import report
from lapid_jax.training import evaluate, train


def test_sinusoids_have_the_stated_ranges():
    x, y = jax.vmap(lambda key: sinusoid(key, 20))(jax.random.split(jax.random.key(0), 500))
    # A·sin(x − p) = A·cos p·sin x − A·sin p·cos x
    a, b = np.array(
        [
            np.linalg.lstsq(np.hstack([np.sin(u), -np.cos(u)]), v)[0][:, 0]
            for u, v in zip(np.array(x), np.array(y), strict=True)
        ]
    ).T
    ranges = [(values.min(), values.max()) for values in (x, np.hypot(a, b), np.arctan2(b, a))]
    np.testing.assert_allclose(ranges, [(-5, 5), (0.1, 5), (0, np.pi)], atol=0.06)


@pytest.mark.parametrize("rule", ["lapid", "modgrad"])
def test_a_short_run_learns_and_reports(rule, tmp_path, drawn):
    config = load_config(
        "sinusoid",
        {
            "rule.name": rule,
            "rule.steps": 2,
            "train.steps": 3000 if rule == "lapid" else 1500,
            "train.meta_batch": 8,
            "eval.episodes": 100,
        }
        | ({"rule.context": 30, "rule.hidden": 8} if rule == "modgrad" else {}),
    )
    results = train(config, tmp_path)
    assert results["mse"] == results["per_step"][-1] < results["per_step"][0] / 2
    if rule == "lapid":
        noisy = evaluate(tmp_path, {"rule.noise": 5})["mse"]
        assert noisy > 1.02 * results["mse"]
        assert evaluate(tmp_path, {"rule.noise": 1e30})["diverged"] == 100
        assert not any("NaN" in path.read_text() for path in tmp_path.glob("evaluations/*.json"))
        table = report([tmp_path])
        assert "sinusoid 10-shot" in table and "diverged" in table
        np.testing.assert_allclose(
            drawn["noise"][0].lines[0].get_xydata()[:2], [[0, results["mse"]], [5, noisy]]
        )
        task = {name: array[2] for name, array in np.load(tmp_path / "inspection.npz").items()}
        curves = {line.get_label(): line.get_xydata() for line in drawn["fits"][2].lines}
        np.testing.assert_allclose(curves["support"], np.hstack([task["inputs"], task["targets"]])[:10])
        fitted = np.hstack([task["inputs"][10:], task["fits"][-1]])
        np.testing.assert_allclose(curves["step 2"], fitted[fitted[:, 0].argsort()])


def test_gradient_noise_is_gaussian_and_fresh_at_each_step():
    changes = {"rule.name": "sgd", "rule.learning_rate": 1, "rule.noise": 0.5}
    _, moves = Adaptation.from_config(load_config(changes=changes)).run(
        {}, {"w": jnp.ones(5000)}, lambda p, _: (0.0, None), lambda _, s: s.updated["w"] - s.params["w"]
    )
    np.testing.assert_allclose(np.cov(moves), 0.25 * np.eye(5), atol=0.02)


def test_noise_does_not_reach_the_loss_that_modgrad_looks_ahead_on():
    adaptation = Adaptation.from_config(load_config(changes={"rule.name": "modgrad", "rule.noise": 1}))
    params = {"w": jnp.ones((4, 3))}
    learned = adaptation.rule.init(jax.random.key(0), params)
    # On a flat loss the context is zero, and then the sisters' first layer has no effect.
    moved = jax.grad(
        lambda x: adaptation.run(x, params, lambda p, _: (0.0, None), lambda *_: None)[0]["w"].sum()
    )
    sister = moved(learned)["w"][0]
    assert sister["output_bias"].any() and not sister["hidden_kernel"].any()
