"""Every optimizer that optax ships, as an inner rule. `docs/library.md` states the result."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ROOT
from jax.test_util import check_grads

from lapid_jax import adapt

RATE = 0.05


def takes_a_rate(function):
    return (
        inspect.isfunction(function)
        and next(iter(inspect.signature(function).parameters), "") == "learning_rate"
    )


OPTIMIZERS = {
    name: (lambda make=make: make(RATE))
    for module in (optax, optax.contrib)
    for name, make in vars(module).items()
    if takes_a_rate(make) and not name.startswith(("scale_by", "_"))
} | {
    "noisy_sgd": lambda: optax.noisy_sgd(RATE, key=0),
    "polyak_sgd": optax.polyak_sgd,
    "lbfgs": optax.lbfgs,
    "dpsgd": lambda: optax.contrib.dpsgd(RATE, 1.0, 0.1, 0),
    "lookahead": lambda: optax.lookahead(optax.sgd(RATE), 2, 0.5),
    "mechanize": lambda: optax.contrib.mechanize(optax.sgd(1.0)),
    "sam": lambda: optax.GradientTransformation(*optax.contrib.sam(optax.sgd(RATE), optax.sgd(RATE))),
    "schedule_free": lambda: optax.contrib.schedule_free(optax.sgd(RATE), RATE),
}
# Each of these has the fault that the manual gives it.
NAN_IN_REVERSE = {"radam", "lamb", "lars"}
NOT_THEIR_DERIVATIVE = {"lbfgs", "galore"}
OTHER_ARGUMENTS = {"dpsgd", "sophia"}
START = {"w": np.array([[0.3, -1.2, 0.5], [0.8, 0.1, -0.4]]), "dead": np.array([-1.0, -2.0])}


def loss(params):
    params = getattr(params, "fast", params)
    return jnp.sum(jnp.cosh(params["w"] - 1) * jnp.arange(1, 4)) + jnp.sum(jax.nn.relu(params["dead"]))


def started(name, params):
    return optax.LookaheadParams.init_synced(params) if name == "lookahead" else params


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - OTHER_ARGUMENTS))
def test_it_takes_optaxs_steps_and_differentiates_past_a_zero_gradient(name, float64):
    tx = optax.with_extra_args_support(OPTIMIZERS[name]())

    @jax.jit
    def one_step(params, state):
        value, grads = jax.value_and_grad(loss)(getattr(params, "fast", params))
        updates, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        return optax.apply_updates(params, updates), state

    params = started(name, jax.tree.map(jnp.asarray, START))
    state = tx.init(params)
    for _ in range(3):
        params, state = one_step(params, state)
    after = jax.jit(lambda start: loss(adapt(loss, started(name, start), tx, 3)))
    assert after(START) == pytest.approx(float(loss(params)), rel=1e-7)
    direction = {"w": np.cos(np.arange(6.0)).reshape(2, 3), "dead": np.ones(2)}
    ahead, behind = (after(optax.tree.add_scale(START, size, direction)) for size in (1e-5, -1e-5))
    expected = pytest.approx(float(ahead - behind) / 2e-5, rel=1e-4)
    if name in NAN_IN_REVERSE | NOT_THEIR_DERIVATIVE:
        assert (float(jax.jvp(after, (START,), (direction,))[1]) == expected) == (name in NAN_IN_REVERSE)
    else:
        assert float(optax.tree.vdot(jax.jit(jax.grad(after))(START), direction)) == expected


@pytest.mark.parametrize("name", ["lamb", "lars"])
def test_a_trust_ratio_differentiates_where_every_layer_has_a_gradient(name, float64):
    after = jax.jit(lambda w: loss(adapt(loss, {"w": w, "dead": -START["dead"]}, OPTIMIZERS[name](), 3)))
    check_grads(after, (START["w"],), 1, ["rev"])


def test_sophia_asks_for_its_own_argument():
    with pytest.raises(ValueError, match="obj_fn"):
        adapt(loss, START, OPTIMIZERS["sophia"](), 3)


def test_dpsgd_takes_a_layers_rows_for_examples():
    moved = adapt(loss, START, OPTIMIZERS["dpsgd"](), 1)["w"] - START["w"]
    np.testing.assert_allclose(moved[0], moved[1], atol=1e-6)


def test_the_manual_names_the_exceptions():
    page = (ROOT / "docs/library.md").read_text("utf-8")
    named = (*NAN_IN_REVERSE, *NOT_THEIR_DERIVATIVE, *OTHER_ARGUMENTS, "lookahead", "sam")
    assert all(f"`{name}`" in page for name in named)
