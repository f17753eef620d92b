import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ROOT

from lapid_jax import adapt, load_rule, rules, save_rule
from lapid_jax.config import load_config
from lapid_jax.errors import UserError
from lapid_jax.learners.classifier import Classifier
from lapid_jax.training import export, load_trained, train

PARAMS = {"a": jnp.arange(6.0).reshape(2, 3), "b": [jnp.ones(3), jnp.ones(())]}
LAYERED = {name: make() for name, make in rules.BUILT_IN.items() if name not in ("sgd", "pid")}
ALL = LAYERED | {"shared": rules.lapid(shared=True, terms="pi", decay=0.5), "pid": rules.pid(0.1, kd=3)}


def loss(params):
    return sum(jnp.sum(jnp.cos(x)) for x in jax.tree.leaves(params))


def trained(rule, params=PARAMS):
    """Arrays that differ from their start and from each other, and that are the same on any machine."""
    learned = rule.init(jax.random.key(0), params)
    return jax.tree.map(lambda x: x + 0.05 * np.sin(np.arange(x.size, dtype="f4")).reshape(x.shape), learned)


@pytest.mark.parametrize("name", ALL)
def test_a_saved_rule_takes_the_same_steps(name, tmp_path):
    rule, learned = ALL[name], trained(ALL[name])
    for _ in range(2):
        save_rule(tmp_path / "rule", rule, learned)
    expected = adapt(loss, PARAMS, rule.optimizer(learned), 3)
    chex.assert_trees_all_equal(adapt(loss, PARAMS, load_rule(tmp_path / "rule"), 3), expected)


@pytest.mark.parametrize("name", LAYERED)
@pytest.mark.parametrize(
    "other", [{"z": PARAMS["a"], "b": PARAMS["b"]}, PARAMS | {"z": 1.0}], ids=["renamed", "more"]
)
def test_a_rule_never_acts_on_other_layers(name, other, tmp_path):
    save_rule(tmp_path / "rule", LAYERED[name], learned := jax.jit(lambda: trained(LAYERED[name]))())
    for tx in (LAYERED[name].optimizer(learned), load_rule(tmp_path / "rule")):
        with pytest.raises(UserError, match=r"learned for the layers a, b.0, b.1, .* also have z"):
            adapt(loss, other, tx, 1)


def test_layers_are_matched_by_name_whatever_their_order():
    flat = {"a-b": jnp.ones(2), "a/x": jnp.full(2, 2.0)}
    rule = rules.lapid(learning_rate=0.3)
    tx = rule.optimizer(trained(rule, flat))
    nested = adapt(loss, {"a": {"x": flat["a/x"]}, "a-b": flat["a-b"]}, tx)
    chex.assert_trees_all_close({"a-b": nested["a-b"], "a/x": nested["a"]["x"]}, adapt(loss, flat, tx))


def test_a_shared_rule_learned_on_one_model_helps_a_larger_one():
    def after(learned, key, shapes, steps):
        start = [jax.random.normal(jax.random.fold_in(key, n), shape) for n, shape in enumerate(shapes)]

        def bowls(layers):  # Matrices are a hundred times as steep as vectors.
            return sum(jnp.sum(x**2) * (1 if x.ndim > 1 else 0.01) for x in layers)

        return bowls(adapt(bowls, start, rule.optimizer(learned), steps))

    rule = rules.lapid(learning_rate=0.1, shared=True, terms="p")
    start, keys = rule.init(jax.random.key(0), jnp.ones(1)), jax.random.split(jax.random.key(1), 200)
    learned = adapt(
        lambda x, key: after(x, key, [(4, 4), (80,), (10, 8), (4,)], 6), start, optax.adam(0.02), inputs=keys
    )
    before, now = (after(x, keys[0], [(30,), (9, 7), (20, 3), (11,), (5,)], 6) for x in (start, learned))
    assert now < before / 10


def test_a_runs_rule_takes_the_runs_steps(finished_run, tmp_path):
    stored = load_trained(finished_run)
    classifier = Classifier.from_config(stored.config)
    weights = stored.models(jax.eval_shape(lambda: classifier.init(jax.random.key(0), 3)))[0]
    params = {name: jnp.full(2, float(n)) for n, name in enumerate(classifier.adapted_names(weights))}
    expected = adapt(loss, params, classifier.adaptation.rule.optimizer(weights["rule"]))
    export(finished_run, tmp_path / "model.safetensors")
    for path in (finished_run, tmp_path / "model.safetensors"):
        chex.assert_trees_all_close(adapt(loss, params, load_rule(path)), expected, atol=1e-6)


def test_a_shared_rule_leaves_its_run(tmp_path):
    train(load_config("sinusoid", {"rule.shared": True, "train.steps": 20, "eval.episodes": 2}), tmp_path)
    tx = optax.chain(optax.clip(1.0), load_rule(tmp_path))
    updates, state = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    np.testing.assert_allclose(updates["b"][0], -optax.tree.get(state, "gains")[0, 1], rtol=1e-6)
    assert abs(updates["b"][0][0] + 0.003) > 1e-5


def test_what_cannot_be_saved_or_loaded_is_named(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for attempt, message in [
        (lambda: save_rule(tmp_path / "rule", rules.fixed(optax.adam(0.1)), {}), "built-in"),
        (lambda: save_rule(tmp_path / "notes", ALL["pid"], {}), "not a saved rule"),
        (lambda: save_rule(tmp_path / "rule", rules.pid(kd=optax.constant_schedule(1)), {}), "kd holds"),
        (lambda: save_rule(tmp_path / "rule", rules.pid(kp=jnp.ones(3)), {}), "kp holds"),
        (lambda: save_rule(tmp_path / "rule", ALL["lapid"], trained(ALL["shared"])), "this rule's init"),
        (lambda: load_rule(tmp_path / "notes"), "neither"),
    ]:
        with pytest.raises(UserError, match=message):
            attempt()


@pytest.mark.parametrize("name", ["lapid", "shared"])
def test_rule_format_1_opens(name):
    """Never regenerate these fixtures: they stand for what users have stored."""
    folder = ROOT / "tests/fixtures/rules_1"
    end = adapt(loss, PARAMS, load_rule(folder / f"{name}.safetensors"), 7)
    np.testing.assert_allclose(
        jax.flatten_util.ravel_pytree(end)[0], np.loadtxt(folder / f"{name}.txt"), rtol=1e-5
    )
