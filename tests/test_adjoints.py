import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ROOT
from jax.test_util import check_grads

from lapid_jax import adapt, adjoints, pid, rules

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 3)), RANDOM.normal(size=12)
EXACT = {
    "unrolled": adjoints.unrolled(),
    "checkpointed": adjoints.checkpointed(),
    "checkpointed in padded levels": adjoints.checkpointed(branching=2),
    "mixed": adjoints.mixed(),
    "checkpointed mixed": adjoints.checkpointed(adjoints.mixed(), branching=3),
    "truncated to all": adjoints.truncated(7, adjoints.mixed()),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_adjoints_match_finite_differences_for_every_kind_of_value(name, float64):
    """The start, the optimizer's state and gains, closed-over values and integers, inputs, and the model's state."""

    @jax.jit
    def outer(start, rate, shares, rows, running, momentum, order):
        def loss(w, running, row):
            errors = jnp.tanh(X @ w) - Y * row + running
            return jnp.sum(shares[order] * errors**2), (0.5 * running + errors.mean(), errors[0])

        tx = optax.sgd(rate, momentum=0.5)
        end, running, state, probed = adapt(
            loss,
            start,
            tx,
            inputs=rows,
            has_aux=True,
            model_state=running,
            state=optax.tree.set(tx.init(start), trace=momentum),
            return_state=True,
            probe=lambda step: step.loss * step.aux,
            adjoint=EXACT[name],
        )
        return jnp.sum(jnp.sin(end)) + running + state[0].trace.sum() + probed @ jnp.arange(7.0)

    values = (
        RANDOM.normal(size=3),
        0.1,
        RANDOM.uniform(size=12) / 6,
        RANDOM.normal(size=7),
        0.3,
        np.ones(3) / 9,
    )
    check_grads(lambda *x: outer(*x, np.arange(12)[::-1]), values, 1, ["rev"], atol=1e-6, rtol=1e-6, eps=1e-6)


@pytest.mark.parametrize("name", ["mixed", "checkpointed mixed"])
def test_mixed_mode_serves_learned_rules_complex_values_and_batches(name, float64):
    params = {"z": jnp.array([1 + 1j, 0.5j]), "w": jnp.ones(2)}
    rule = rules.lapid(3, 0.1, inputs=["loss", "gradient_log_size"])
    learned = jax.tree.map(lambda x: x + RANDOM.normal(0, 0.1, x.shape), rule.init(jax.random.key(0), params))

    def gradient(adjoint):
        def outer(params, learned, target):
            def loss(p):
                return jnp.sum(jnp.abs(p["z"] ** 2 * p["w"] - target) ** 2) / 9

            return loss(adapt(loss, params, rule.optimizer(learned), 4, adjoint=adjoint))

        targets = jnp.array([1j, 2.0])
        return jax.jit(jax.vmap(jax.grad(outer, (0, 1, 2)), (None, None, 0)))(params, learned, targets)

    chex.assert_trees_all_close(gradient(EXACT[name]), gradient(None), rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("kept", [0, 2, 9])
def test_truncated_differentiates_the_last_steps(kept):
    def end(start, target):
        return adapt(lambda x: (x - target) ** 2, start, optax.sgd(0.1), 5, adjoint=adjoints.truncated(kept))

    value, slopes = jax.value_and_grad(end, (0, 1))(3.0, 1.0)
    shrink = 0.8 ** min(kept, 5)
    np.testing.assert_allclose([value, *slopes], [1 + 2 * 0.8**5, shrink, 1 - shrink], rtol=1e-5)


@pytest.mark.parametrize("differentiate", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("unit", [1.0, 1 + 0.5j])
def test_implicit_matches_ridge_regression_in_closed_form(unit, differentiate, float64):
    x = X * unit ** np.arange(3)

    def fitted(penalty, centre, y):
        def loss(w):
            return jnp.sum(jnp.abs(x @ w - y) ** 2) + penalty * jnp.sum(jnp.abs(w - centre) ** 2)

        return adapt(loss, centre * unit, optax.sgd(0.02), 600, adjoint=adjoints.implicit(tolerance=1e-12))

    def solved(penalty, centre, y):
        return jnp.linalg.solve(x.conj().T @ x + penalty * jnp.eye(3), x.conj().T @ y + penalty * centre)

    ours, exact = (
        differentiate(lambda *a, f=f: (f(*a) * unit).real, (0, 1, 2))(2.0, jnp.ones(3), Y)
        for f in (fitted, solved)
    )
    chex.assert_trees_all_close(ours, exact, atol=1e-8)


def test_implicit_takes_a_line_search_that_stops_when_it_is_done(float64):
    def minimum(c, steps):
        def done(step):
            return jnp.abs(step.grads) < 1e-10

        return adapt(
            lambda x: jnp.exp(x) - c * x, 0.0, optax.lbfgs(), steps, until=done, adjoint=adjoints.implicit()
        )

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(minimum))(3.0, 100), [np.log(3), 1 / 3], rtol=1e-8)


@pytest.mark.parametrize(("steps", "slopes"), [(0, (1, [0, 0, 0])), (2, (0, [0, 1, 0])), (3, (0, [0, 0, 1]))])
@pytest.mark.parametrize("narrow", [jnp.float32, jnp.bfloat16])
def test_implicit_differentiates_the_last_step_that_was_taken(steps, slopes, narrow):
    def end(start, rows, steps):
        def loss(p, row):
            return ((p[0] - row) ** 2 + p[1] ** 2) / 2

        way = adjoints.implicit()
        return adapt(loss, (start, jnp.ones((), narrow)), optax.sgd(1.0), steps, inputs=rows, adjoint=way)[0]

    of_start, of_rows = jax.jit(jax.grad(end, (0, 1)))(5.0, jnp.arange(3.0), steps)
    assert (of_start, of_rows.tolist()) == slopes


@pytest.mark.parametrize("adjoint", [adjoints.mixed(), adjoints.implicit(tolerance=1e-12)])
def test_a_reversed_gradient_has_no_symmetric_hessian_and_is_still_right(adjoint, float64):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    def end(target):
        def game(p):
            return jnp.sum((p - target) ** 2) + jax.jit(reverse)(p[0]) * p[1]

        return adapt(game, jnp.zeros(2), optax.sgd(0.2), 100, adjoint=adjoint) @ jnp.array([1.0, 3.0])

    check_grads(end, (jnp.array([1.0, 2.0]),), 1, ["rev"], atol=1e-6, rtol=1e-6)


def temporaries(function, *arguments):
    return jax.jit(jax.grad(function)).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("steps", [3, 10, 37])
@pytest.mark.parametrize(
    ("options", "growth"),
    [
        ({"remat": True}, 6),
        ({"adjoint": adjoints.truncated(2)}, 1.1),
        ({"adjoint": adjoints.implicit()}, 1.1),
    ],
)
def test_memory_at_a_hundred_times_the_steps(options, growth, steps):
    def at(steps):
        def after(c):
            end = adapt(lambda w: jnp.sum(jnp.tanh(w - c) ** 2), jnp.ones(10_000), pid(c), steps, **options)
            return jnp.sum(end**2)

        return temporaries(after, 0.01)

    assert at(100 * steps) <= growth * at(steps)


def test_mixed_mode_needs_an_eighth_of_the_memory_on_a_rematerialised_transformer(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from differentiation_cases import CASES

    case = CASES["transformer"]
    plain, mixed = (temporaries(case.in_jax(way), case.arrays()) for way in (None, adjoints.mixed()))
    # Later compilers need less for the unrolled form.
    assert (8 if jax.__version__.startswith("0.10.") else 6) * mixed <= plain
