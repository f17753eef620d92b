import itertools
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lapid_jax
from lapid_jax import rules
from lapid_jax.errors import UserError
from lapid_jax.learners.adaptation import blend_step_losses
from lapid_jax.rules import RULES
from lapid_jax.rules.checks import CHECKS
from lapid_jax.rules.lapid import INPUTS
from lapid_jax.rules.packing import Packing

# ALFA's detached input is, by design, invisible to the meta-gradient.
BATTERY = {name: make() for name, make in RULES.items()} | {
    "alfa": rules.alfa(detach=False),
    "modgrad": rules.modgrad(0.02, context=16),
    "modgrad+pid": rules.modgrad(0.02, context=16, modulated=["hidden"], then_pid=True, context_limit=0.01),
    "shared": rules.lapid(shared=True),
    "lapid++": rules.lapid(accumulate=False),
    "paper": rules.lapid(
        steps=2, generated="id", terms="pi", inputs=("weight_mean", "weight_variance", "gradient_mean")
    ),
}
RANDOM = np.random.default_rng(0)
PARAMS = {"a": RANDOM.normal(size=(9, 11)).astype(np.float32), "b": RANDOM.normal(size=3).astype(np.float32)}


def loss(params):
    return sum(jnp.sum(jnp.cos(x)) for x in jax.tree.leaves(params))


def run(tx, steps=7):
    return lapid_jax.adapt(loss, PARAMS, tx, steps)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", BATTERY)
def test_battery(name, check):
    CHECKS[check](BATTERY[name])


def test_the_battery_catches_a_broken_rule():
    detached = rules.Rule(
        lambda key, params: jnp.array(0.05), lambda rate: optax.sgd(jax.lax.stop_gradient(rate))
    )
    for check in ("meta_gradient", "everything_learns"):
        with pytest.raises(AssertionError, match="rule"):
            CHECKS[check](detached)
    flat = rules.Rule(
        lambda key, params: jax.tree.map(jnp.ravel, params),
        lambda rates: optax.stateless(
            lambda grads, _: jax.tree.map(lambda g, r: -g * r.reshape(g.shape), grads, rates)
        ),
    )
    with pytest.raises(AssertionError, match="one class"):
        CHECKS["any_class_count"](flat)


def test_the_battery_catches_a_rule_that_remembers_earlier_tasks():
    def optimizer(learned):
        calls = itertools.count()  # As the released code keeps its buffers.
        return optax.stateless(lambda grads, _: optax.tree.scale(-0.01 * (1 + next(calls)), grads))

    with pytest.raises(AssertionError, match="earlier task"):
        CHECKS["independent_tasks"](rules.Rule(lambda key, params: {}, optimizer))


@pytest.mark.parametrize(
    ("rule", "plain"),
    [
        (rules.lapid(learning_rate=0.1), lapid_jax.pid(0.1)),
        (rules.lapid(learning_rate=0.1, terms="pd"), lapid_jax.pid(0.1, ki=0)),
        (rules.lapid(learning_rate=0.1, terms="pi"), optax.sgd(0.1, momentum=0.9)),
        (rules.lapid(learning_rate=0.1, accumulate=False), lapid_jax.pid(0.1, accumulate=False)),
        (rules.lapid(learning_rate=0.1, shared=True), lapid_jax.pid(0.1)),
        (rules.layer_rates(learning_rate=0.1), optax.sgd(0.1)),
        (rules.meta_sgd(0.1), optax.sgd(0.1)),
        (rules.alfa(5, 0.1, 0.02), optax.chain(optax.add_decayed_weights(0.2), optax.sgd(0.1))),
    ],
)
def test_untrained_rules_are_their_plain_forms_even_past_the_last_row(rule, plain):
    chex.assert_trees_all_close(
        run(rule.optimizer(rule.init(jax.random.key(0), PARAMS))), run(plain), atol=1e-5
    )


def test_generated_gains_reach_their_own_layer_and_term():
    rule = rules.lapid(steps=1, generated="id")
    learned = rule.init(jax.random.key(0), PARAMS)
    learned["generator"]["output_bias"] = jnp.array([1.0, -1.0, 2.0, 0.0])
    ki, kd = (
        dict(zip("ab", 2 * jax.nn.sigmoid(x), strict=True)) for x in jnp.array([[1.0, -1.0], [2.0, 0.0]])
    )
    chex.assert_trees_all_close(run(rule.optimizer(learned)), run(lapid_jax.pid(0.01, 1, ki, kd)), atol=1e-6)


@pytest.mark.parametrize("limit", [0, 0.02])
def test_modgrad_follows_its_equations(limit, float64):
    params = optax.tree.cast(PARAMS, np.float64)
    rule = rules.modgrad(0.1, rank=2, context=4, modulated=["a"], context_limit=limit)
    learned, grads = rule.init(jax.random.key(0), params), jax.grad(loss)(params)

    def stepped(context):
        first, second = (
            np.einsum(
                "h,hks->ks",
                np.maximum(context @ s["hidden_kernel"] + s["hidden_bias"], 0),
                s["output_kernel"],
            )
            + s["output_bias"]
            for s in jax.device_get(learned["a"])
        )
        attention = np.exp(first[:, 0] + second[:, 0])
        modulator = sum(
            a * np.outer(h2, h1)
            for a, h1, h2 in zip(attention / attention.sum(), first[:, 1:], second[:, 1:], strict=True)
        )
        return {
            "a": params["a"] - 0.1 * np.maximum(modulator, 0) * grads["a"],
            "b": params["b"] - 0.1 * grads["b"],
        }

    context = np.array([(loss(stepped(-nudge)) - loss(stepped(nudge))) / 2e-6 for nudge in 1e-6 * np.eye(4)])
    assert np.abs(context).max() > 0.01
    context /= np.hypot(1, np.linalg.norm(context) / limit) if limit else 1
    chex.assert_trees_all_close(
        lapid_jax.adapt(loss, params, rule.optimizer(learned), 1), stepped(context), atol=1e-6
    )


def test_layer_statistics_match_numpy():
    layers = Packing(PARAMS)
    weight, other = layers.pack(PARAMS), jax.tree.map(np.sin, PARAMS)
    chex.assert_trees_all_equal(layers.unpack(weight), PARAMS)
    pairs = [(PARAMS[name].ravel(), other[name].ravel()) for name in "ab"]
    expected = {
        "weight_mean": [w.mean() for w, _ in pairs],
        "weight_variance": [w.var() for w, _ in pairs],
        "gradient_mean": [g.mean() for _, g in pairs],
        "gradient_cosine": [w @ g / np.linalg.norm(w) / np.linalg.norm(g) for w, g in pairs],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(
            INPUTS[name](layers, SimpleNamespace(weight=weight, grad=layers.pack(other), previous=weight)),
            values,
            rtol=1e-4,
        )


def test_gains_can_follow_the_loss():
    rule = rules.lapid(steps=1, inputs=["loss"], generated="p")
    learned = rule.init(jax.random.key(0), PARAMS)
    learned["generator"] |= {
        "hidden_kernel": jnp.eye(2),
        "hidden_bias": jnp.zeros(2),
        "output_kernel": jnp.eye(2),
    }
    tx = rule.optimizer(learned)
    _, state = tx.update(PARAMS, tx.init(PARAMS), PARAMS, value=np.sinh(1.5))
    np.testing.assert_allclose(state.gains[0], 0.02 / (1 + np.exp(-1.5)), rtol=1e-5)
    with pytest.raises(ValueError, match="value=loss"):
        tx.update(PARAMS, state, PARAMS)


def test_bad_settings_are_named():
    with pytest.raises(UserError, match="did you mean 'weight_mean'"):
        rules.lapid(inputs=["weight_men"])
    with pytest.raises(UserError, match="terms"):
        rules.lapid(terms="p", generated="id")


def test_multi_step_loss_fades_to_the_last_step():
    losses = jnp.array([100.0, 4.0, 2.0])
    assert [blend_step_losses(losses, progress, 0.5) for progress in (0, 0.25, 0.9)] == [3, 2.5, 2]
