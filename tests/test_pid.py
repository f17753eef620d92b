import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lapid_jax

PARAMS = {"a": np.array([1.0, -2.0], np.float32), "b": {"c": np.array([[0.5]], np.float32)}}


def loss(params):
    return sum(jnp.sum(x**2 + jnp.sin(x)) for x in jax.tree.leaves(params))


def run(tx, steps=5, params=PARAMS):
    return lapid_jax.adapt(loss, params, tx, steps)


def test_worked_example():
    tx = lapid_jax.pid(1.0, 0.1, 0.05, 0.3, 0.9)
    _, path = lapid_jax.adapt(jnp.square, 1.0, tx, 4, probe=lambda step: step.updated)
    np.testing.assert_allclose(path, [0.8, 0.562, 0.32168, 0.1060552], rtol=1e-5)


@pytest.mark.parametrize(
    ("gains", "reference"),
    [
        ((1, 0, 0, 0.9), optax.sgd(0.1)),
        ((1, 1, 0, 0.8), optax.sgd(0.1, momentum=0.8)),
        ((1, 0.3, 0.7, 0.0), optax.optimistic_gradient_descent(0.1, alpha=1.0, beta=0.7)),
    ],
)
def test_special_cases_are_optax_optimizers(gains, reference):
    chex.assert_trees_all_close(run(lapid_jax.pid(0.1, *gains)), run(reference), atol=1e-6)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(-2, 2), min_size=8, max_size=8), st.floats(0, 1), st.booleans())
def test_matches_the_sums_written_out(numbers, decay, accumulate):
    (kp, ki, kd), grads = numbers[:3], numbers[3:]
    tx = lapid_jax.scale_by_pid(kp, ki, kd, decay, accumulate=accumulate)
    state = tx.init(jnp.zeros(()))
    for t, grad in enumerate(grads):
        update, state = tx.update(jnp.float32(grad), state)
        past = range(0 if accumulate else max(t - 1, 0), t)
        integral = sum(decay ** (t - m) * grads[m] for m in past)
        derivative = sum((1 - decay) * decay ** (t - m - 1) * (grads[m + 1] - grads[m]) for m in past)
        assert update == pytest.approx(kp * grad + ki * integral + kd * derivative, abs=1e-5)
    assert len(jax.tree.leaves(state)) == (4 if accumulate else 2)


def test_gains_by_layer_and_by_schedule():
    mixed = run(lapid_jax.pid(0.1, kp={"a": 0.5, "b": lambda count: 1 / (count + 1)}, ki=0, kd=0))
    np.testing.assert_allclose(mixed["a"], run(optax.sgd(0.05))["a"], rtol=1e-6)
    chex.assert_trees_all_close(mixed["b"], run(optax.sgd(lambda count: 0.1 / (count + 1)))["b"], rtol=1e-5)


def test_gains_may_be_tracers(float64):
    params = optax.tree.cast(PARAMS, np.float64)
    after = jax.jit(lambda gains: loss(run(lapid_jax.pid(0.1, *gains), params=params)))
    gains, nudges = jnp.array([1.0, 0.5, 0.3, 0.8]), 1e-6 * jnp.eye(4)
    differences = (jax.vmap(after)(gains + nudges) - jax.vmap(after)(gains - nudges)) / 2e-6
    np.testing.assert_allclose(jax.grad(after)(gains), differences, rtol=1e-6)


def test_optax_wrappers():
    plain = lapid_jax.pid(0.1)
    expected = run(plain)
    chex.assert_trees_all_close(run(optax.inject_hyperparams(lapid_jax.pid)(0.1)), expected, atol=1e-6)
    chex.assert_trees_all_close(
        run(optax.MultiSteps(plain, 2).gradient_transformation(), 10), expected, atol=1e-6
    )
    chex.assert_trees_all_close(run(optax.chain(lapid_jax.scale_by_pid(), optax.scale(-0.1))), expected)
    by_layer = lapid_jax.pid(0.1, kp={"a": 1.0, "b": {"c": 7.0}})
    masked = run(
        optax.chain(optax.masked(by_layer, {"a": True, "b": False}), optax.freeze({"a": False, "b": True}))
    )
    chex.assert_trees_all_close(masked, {"a": expected["a"], "b": PARAMS["b"]})


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_keeps_dtypes(dtype):
    params = {"w": jnp.ones(3, dtype)}
    tx = lapid_jax.pid(0.1, kp=jnp.float32(2), decay=np.float64(0.9))
    updates, state = tx.update(params, tx.init(params))
    chex.assert_trees_all_equal_dtypes((updates, state), (params, tx.init(params)))
    np.testing.assert_allclose(updates["w"].astype(float), -0.2, rtol=0.01)


@pytest.mark.parametrize(("dtype", "large"), [(jnp.bfloat16, 512), (jnp.float32, 1e9)])
def test_the_integral_survives_a_large_gradient(dtype, large):
    tx = lapid_jax.scale_by_pid(kp=0, ki=1, kd=0)
    _, state = tx.update(dtype(1), tx.init(dtype(0)))
    assert float(tx.update(dtype(large), state)[0]) == pytest.approx(0.9, rel=0.01)


def test_integer_parameters_get_the_updates_of_floats():
    def last_update(start):
        tx = lapid_jax.pid(0.1)
        state = tx.init(start)
        for gradient in (0.5, 0.7, 0.3):
            update, state = tx.update(jnp.array(gradient), state)
        return update

    assert last_update(jnp.array(100)) == last_update(jnp.array(100.0)) == pytest.approx(-0.1313)


def test_import_is_light_and_changes_no_setting():
    script = """
import sys, jax
before = dict(jax.config.values)
import optax, lapid_jax
lapid_jax.pid, lapid_jax.adapt, lapid_jax.adjoints, lapid_jax.estimators, lapid_jax.load_rule
assert not {"flax", "orbax", "matplotlib", "PIL", "tensorflow_datasets", "ml_collections"} & set(sys.modules)
assert before.items() <= jax.config.values.items()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
