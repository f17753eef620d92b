import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import lapid_jax
from lapid_jax import control


@pytest.mark.parametrize(
    ("kp", "regime"),
    [
        (-1.5, "negatively damped"),
        (-1, "undamped"),
        (0.2, "underdamped"),
        (3, "critically damped"),
        (6, "overdamped"),
    ],
)
def test_step_response_matches_scipy(kp, regime):
    system, times = control.Continuous(kp, ki=8, kd=0.5), np.linspace(0, 5, 501)
    _, expected = signal.step(([8 / 0.5], [1, (kp + 1) / 0.5, 8 / 0.5]), T=times)
    assert system.regime == regime
    np.testing.assert_allclose(system.step_response(times), expected, atol=1e-8)


def test_overshoot_period_and_settling_match_the_simulated_response():
    system, times = control.Continuous(0.1, 2.0, 3.0), np.linspace(0, 40, 40001)
    _, response = signal.step(([2 / 3], [1, 1.1 / 3, 2 / 3]), T=times)
    first, second = times[signal.find_peaks(response)[0][:2]]
    assert system.overshoot == pytest.approx(response.max() - 1, abs=1e-6)
    assert system.period == pytest.approx(second - first, abs=3e-3)
    assert system.settling_time == pytest.approx(6 * 3 / 1.1)
    assert np.abs(response[times > system.settling_time] - 1).max() < 0.052
    calm = control.Continuous(5, 1, 1)
    assert (calm.overshoot, calm.period) == (0, math.inf)
    with pytest.raises(ValueError, match="positive"):
        control.Continuous(1, 1, 0)


@pytest.mark.parametrize("rate", [0.01, 0.3, 2.0])
def test_ziegler_nichols_gain_is_a_third_of_the_period(rate):
    kd = control.ziegler_nichols_gain(rate)
    assert kd == pytest.approx(control.Continuous(rate, rate, kd).period / 3)


def trajectories(curvatures, gains, steps):
    tx = lapid_jax.pid(1.0, *gains)
    start = jnp.ones(len(curvatures))
    return lapid_jax.adapt(
        lambda x: jnp.sum(curvatures * x**2) / 2, start, tx, steps, probe=lambda s: s.updated
    )[1]


@pytest.mark.parametrize("seed", range(8))
def test_discrete_analysis_predicts_the_optimizer(seed, float64):
    gains = np.random.default_rng(seed).uniform([0.01, 0, -0.2, 0.1], [1, 1, 3, 0.9]).tolist()
    limit = control.largest_stable_curvature(*gains)
    path = np.asarray(trajectories(limit * np.array([0.95, 1.05]), gains, 8000))
    assert abs(path[-10:, 0]).max() < 1e-2
    assert not abs(path[-10:, 1]).max() < 1e2
    a, b = control.poles(0.95 * limit, *gains)
    np.testing.assert_allclose(
        path[3:30, 0], ((a + b) * path[2:29, 0] - a * b * path[1:28, 0]).real, atol=1e-9
    )


def test_gains_that_push_uphill_are_never_stable():
    assert control.largest_stable_curvature(-1, 0, 0) == 0
