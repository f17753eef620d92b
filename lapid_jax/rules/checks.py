"""The checks that every rule must pass, ours or yours. Each raises `AssertionError` with the reason.

They run on a small regression problem in float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from lapid_jax.inner_loop import adapt
from lapid_jax.rules.base import Rule
from lapid_jax.weights import PyTree, filled, named_arrays

_STEPS = 3


def _network(params: PyTree, x: jax.Array) -> jax.Array:
    return (jnp.tanh(x @ params["hidden"] + params["bias"]) @ params["output"])[:, 0]


def _query_loss(rule: Rule, weights: PyTree, task_key: jax.Array) -> jax.Array:
    """A task is a random linear function."""
    slope_key, input_key = jax.random.split(task_key)
    slope, (support, query) = jax.random.normal(slope_key, (2,)), jax.random.normal(input_key, (2, 10, 2))

    def loss(params: PyTree, x: jax.Array = support) -> jax.Array:
        return jnp.mean((_network(params, x) - x @ slope) ** 2)

    return loss(adapt(loss, weights["params"], rule.optimizer(weights["rule"]), _STEPS), query)


def _meta_loss(rule: Rule, weights: PyTree, key: jax.Array) -> jax.Array:
    return jax.vmap(lambda task: _query_loss(rule, weights, task))(jax.random.split(key, 8)).mean()


def _initial(rule: Rule, scale: float = 0.5) -> PyTree:
    random = np.random.default_rng(0)
    shapes = {"hidden": (2, 8), "bias": (8,), "output": (8, 1)}
    params = {name: jnp.asarray(scale * random.normal(size=shape)) for name, shape in shapes.items()}
    return {"params": params, "rule": rule.init(jax.random.key(0), params)}


def _trained(rule: Rule, steps: int, rate: float) -> PyTree:
    """Rules start with zeros that hide some paths, so most checks look after a little training."""

    def loss(weights: PyTree, key: jax.Array) -> jax.Array:
        return _meta_loss(rule, weights, key)

    return adapt(
        loss, _initial(rule), optax.adam(rate), steps, inputs=jax.random.split(jax.random.key(1), steps)
    )


@jax.enable_x64(True)
def check_meta_gradient(rule: Rule) -> None:
    """The meta-gradient of every array matches central finite differences."""
    loss = jax.jit(lambda weights: _meta_loss(rule, weights, jax.random.key(2)))
    weights, random, size = _trained(rule, 2, 0.003), np.random.default_rng(0), 1e-6
    arrays = named_arrays(weights)
    for name, gradient in named_arrays(jax.grad(loss)(weights)).items():
        direction = random.normal(size=gradient.shape)
        ahead, behind = (
            loss(filled(weights, arrays | {name: arrays[name] + shift * direction}))
            for shift in (size, -size)
        )
        expected = (ahead - behind) / (2 * size)
        np.testing.assert_allclose(np.vdot(gradient, direction), expected, rtol=1e-5, atol=1e-9, err_msg=name)


@jax.enable_x64(True)
def check_everything_learns(rule: Rule) -> None:
    """After one outer step, every learned array gets a gradient."""
    gradients = jax.jit(jax.grad(lambda w: _meta_loss(rule, w, jax.random.key(2))))(_trained(rule, 1, 0.003))
    for path, gradient in jax.tree.leaves_with_path(gradients):
        assert np.abs(gradient).max() > 1e-12, f"{jax.tree_util.keystr(path)} gets no gradient"


@jax.enable_x64(True)
def check_constant_layers(rule: Rule) -> None:
    """The meta-gradient is finite where all weights and gradients are zero."""
    gradients = jax.jit(jax.grad(lambda w: _meta_loss(rule, w, jax.random.key(2))))(_initial(rule, scale=0))
    for path, gradient in jax.tree.leaves_with_path(gradients):
        assert np.isfinite(gradient).all(), (
            f"the meta-gradient of {jax.tree_util.keystr(path)} is not finite: look for a root, log or norm of zero"
        )


@jax.enable_x64(True)
def check_independent_tasks(rule: Rule) -> None:
    """A task's updates are the same after another task as before it: the rule keeps nothing outside its state."""
    weights = _trained(rule, 2, 0.003)
    tx = rule.optimizer(weights["rule"])

    def adapted(target: float) -> PyTree:
        inputs = jax.random.normal(jax.random.key(2), (10, 2))
        return adapt(
            lambda params: jnp.mean((_network(params, inputs) - target) ** 2), weights["params"], tx, _STEPS
        )

    with jax.disable_jit():  # Compiled, the rule's Python would run once, and hide what it remembers.
        first, _, again = (ravel_pytree(adapted(target))[0] for target in (1.0, -3.0, 1.0))
    np.testing.assert_allclose(again, first, rtol=1e-9, err_msg="an earlier task changed this one's result")


@jax.enable_x64(True)
def check_learns_toy_problem(rule: Rule) -> None:
    """Meta-training at least halves the query loss on new tasks."""
    loss = jax.jit(lambda weights: _meta_loss(rule, weights, jax.random.key(2)))
    before, after = loss(_initial(rule)), loss(_trained(rule, 500, 0.01))
    assert after < before / 2, f"the loss went from {before:.3f} to {after:.3f}, and had to halve"


def check_any_class_count(rule: Rule) -> None:
    """What is learned for a head of one class serves a head of three, as classification needs."""
    weights = _initial(rule)
    tx, three = rule.optimizer(weights["rule"]), weights["params"] | {"output": jnp.ones((8, 3))}
    try:
        jax.eval_shape(lambda params: adapt(optax.tree.norm, params, tx, _STEPS), three)
    except (TypeError, ValueError) as error:
        raise AssertionError(
            "`init` sees a head of one class, so its arrays must broadcast along the last axis"
        ) from error


CHECKS = {
    "meta_gradient": check_meta_gradient,
    "everything_learns": check_everything_learns,
    "constant_layers": check_constant_layers,
    "independent_tasks": check_independent_tasks,
    "any_class_count": check_any_class_count,
    "learns_toy_problem": check_learns_toy_problem,
}
