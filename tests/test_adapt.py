import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lapid_jax import adapt, adjoints, pid, rules


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(("first_order", "slope"), [(False, 0.8**3), (True, 1.0)])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_derivative_of_descent_on_a_quadratic(differentiate, first_order, slope, remat):
    def adapted(start):
        return adapt(jnp.square, start, optax.sgd(0.1), 3, first_order=first_order, remat=remat)

    assert differentiate(adapted)(2.0) == pytest.approx(slope)


def test_inputs_aux_and_probe():
    def loss(x, target):
        return (x - target) ** 2 / 2, target * 10

    targets = jnp.array([1.0, 3.0])
    end, steps = adapt(loss, 0.0, optax.sgd(1.0), 2, inputs=targets, has_aux=True, probe=lambda step: step)
    assert end == 3
    observed = [steps.params, steps.loss, steps.aux, steps.grads, steps.updated]
    np.testing.assert_allclose(observed, [[0, 1], [0.5, 2], [10, 30], [-1, -2], [1, 3]])


def test_optimizers_that_need_the_loss_itself():
    assert adapt(lambda x: (x - 3) ** 2, jnp.zeros(()), optax.lbfgs(), 3) == pytest.approx(3, abs=1e-4)


def test_no_steps_and_negative_steps():
    assert adapt(jnp.square, 2.0, optax.sgd(0.1), 0) == 2
    with pytest.raises(ValueError, match="negative"):
        adapt(jnp.square, 2.0, optax.sgd(0.1), -1)


def test_remat_keeps_memory_flat():
    def temporaries(steps, remat):
        def meta_loss(w, x):
            def loss(w):
                return jnp.tanh(x @ w).var()

            return loss(adapt(loss, w, optax.sgd(0.1), steps, remat=remat))

        compiled = jax.jit(jax.grad(meta_loss)).lower(jnp.ones((8, 8)), jnp.ones((4096, 8))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(50, True) < 1.1 * temporaries(5, True) < temporaries(50, False) / 10


def bowl(params, target=1.0):
    return sum(jnp.sum(jnp.abs(x - target) ** 2) for x in jax.tree.leaves(params))


def test_two_calls_equal_one_long_one():
    tx, start, rows = pid(0.1), jnp.zeros(2), jnp.arange(7.0)
    middle, state = adapt(bowl, start, tx, inputs=rows[:3], return_state=True)
    resumed = adapt(bowl, middle, tx, inputs=rows[3:], state=state, return_state=True)
    chex.assert_trees_all_close(resumed, adapt(bowl, start, tx, inputs=rows, return_state=True), rtol=1e-6)
    assert resumed[1][0].count == 7


def test_model_state_is_carried_and_everything_is_returned_in_order():
    def loss(x, total, row):
        return (x - row) ** 2 / 2, (total + x, -row)

    rows = jnp.array([1.0, 3.0, 7.0])
    options = {"model_state": 0.0, "has_aux": True, "return_state": True, "probe": lambda step: step.aux}
    end, total, state, probed = adapt(loss, 0.0, optax.sgd(1.0), inputs=rows, **options)
    assert (end, total, state, probed.tolist()) == (7, 4, optax.sgd(1.0).init(0.0), [-1, -3, -7])


@pytest.mark.parametrize(
    "rule", [rules.sgd(0.1), rules.lapid(learning_rate=0.1), rules.alfa(learning_rate=0.1)]
)
def test_complex_parameters_move_as_their_two_parts_do(rule):
    def end(start, target):
        return adapt(
            lambda z: bowl(z, target), start, rule.optimizer(rule.init(jax.random.key(0), start)), 10
        )

    np.testing.assert_allclose(end(jnp.array(1j), 2 - 1j), end(0.0, 2.0) + 1j * end(1.0, -1.0), rtol=1e-5)


@pytest.mark.parametrize("remat", [False, True])
def test_a_traced_count_and_an_early_stop(remat):
    def after(start, steps=30, **options):
        return adapt(jnp.square, start, optax.sgd(0.1), steps, remat=remat, **options)

    counted = jax.jit(jax.vmap(jax.value_and_grad(lambda x, steps: after(x, steps, max_steps=12)), (None, 0)))
    np.testing.assert_allclose(
        counted(1.0, jnp.array([0, 4, 99])), [0.8 ** np.array([0, 4, 12])] * 2, rtol=1e-5
    )
    assert jax.grad(after)(1.0, until=lambda step: step.updated < 0.5) == pytest.approx(0.8**4)
    assert after(1.0, until=lambda step: step.updated < 0.5, probe=lambda step: True)[1].sum() == 4
    if not remat:
        assert jax.jit(jax.jacfwd(after))(1.0, 6) == pytest.approx(0.8**6)


def test_a_whole_equinox_model_adapts_its_arrays_alone():
    model = eqx.nn.Sequential(
        [eqx.nn.MLP(1, 1, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.25, inference=True)]
    )

    def loss(model):
        return jnp.sum((model(jnp.ones(1)) - 3) ** 2)

    rule = rules.layer_rates(learning_rate=0.1)
    tx = rule.optimizer(rule.init(jax.random.key(0), model))
    by_hand = eqx.apply_updates(model, optax.tree.scale(-0.1, eqx.filter_grad(loss)(model)))
    assert eqx.tree_equal(adapt(loss, model, tx, 1), by_hand, rtol=1e-5, atol=1e-6)
    assert adapt(bowl, {"w": 0.0, "count": 3}, optax.sgd(0.5), 1) == {"w": 1, "count": 3}


@pytest.mark.parametrize("adjoint", [adjoints.unrolled(), adjoints.mixed()], ids=["unrolled", "mixed"])
def test_a_whole_nnx_model_keeps_its_statistics_and_its_random_stream(adjoint):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs, x = nnx.Rngs(0), jax.random.normal(jax.random.key(0), (8, 2))
    model = nnx.Sequential(
        nnx.Linear(2, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )

    def loss(model):
        return jnp.mean((model(x) - x[:, :1]) ** 2)

    adapted = adapt(loss, model, optax.sgd(0.1), 3, adjoint=adjoint)
    assert not model.layers[1].mean[...].any()
    slope = jax.grad(lambda rate: loss(adapt(loss, model, optax.sgd(rate), 3, adjoint=adjoint)))(0.1)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, nnx.grad(loss)(model))
    ours, theirs = (nnx.state(each, nnx.Not(nnx.RngKey)) for each in (adapted, model))
    chex.assert_trees_all_close(ours, theirs, atol=1e-6)
    assert slope < 0


def test_numbers_beside_an_nnx_model_and_inside_it_adapt():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    model.bare = jnp.zeros(2)
    end = adapt(bowl, {"model": model, "array": jnp.zeros(2), "number": 0.0}, optax.sgd(0.5), 1)
    assert bowl(end) == pytest.approx(0, abs=1e-10)


def test_a_traced_hyperparameter_keeps_a_narrow_state_narrow():
    def after(momentum):
        return adapt(jnp.square, jnp.bfloat16(1), optax.sgd(0.25, momentum=momentum), 2)

    assert jax.jit(jax.value_and_grad(after))(jnp.float32(0.25)) == (0.125, -0.5)


@pytest.mark.parametrize(
    ("params", "tx", "options", "message"),
    [
        ({"params": 1.0, "batch_stats": {"mean": 0.0}}, pid(0.1), {}, "model_state"),
        ({"w": jnp.array(1)}, pid(0.1), {}, r"params\['w'\]"),
        (1.0, rules.lapid(), {}, r"rule\.optimizer\(learned\)"),
        (1.0, optax.lookahead(pid(0.1), 2, 0.5), {}, "LookaheadParams"),
        (1.0, pid(0.1), {"steps": 5, "inputs": jnp.ones(8)}, "inputs has 8 rows"),
        (1.0, pid(0.1), {"inputs": (jnp.ones(8), jnp.ones(7))}, "same number of rows"),
        (
            1.0,
            pid(0.1),
            {"steps": 3, "until": lambda step: False, "adjoint": adjoints.truncated(1)},
            "fixed number",
        ),
        (1.0, pid(0.1), {"until": lambda step: False}, "needs a limit"),
        (1.0, pid(0.1), {"steps": 9, "max_steps": 9, "inputs": jnp.ones(8)}, "only 8 rows"),
        (1.0, pid(0.1), {"first_order": True, "adjoint": adjoints.implicit()}, "no meaning"),
    ],
)
def test_mistakes_are_named(params, tx, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adapt(bowl, params, tx, **options)
