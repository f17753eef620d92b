import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import tiny
from jax.interpreters import partial_eval

from lapid_jax.errors import UserError
from lapid_jax.learners.classifier import Classifier
from lapid_jax.presets import PRESETS
from lapid_jax.problems import PROBLEMS
from lapid_jax.weights import named_arrays


def problem_and_task(changes=None, presets=()):
    config = tiny({"model.filters": 3} | (changes or {}), presets)
    problem = PROBLEMS[config.problem](config)
    tasks = problem.tasks["train"]
    return (
        problem,
        jax.jit(problem.init)(jax.random.key(0)),
        tasks.load(tasks.store, jax.jit(tasks.draw)(jax.random.key(1))),
    )


@pytest.mark.parametrize("presets", [[], ["paper"], ["maml++"], ["anil"], ["modgrad"], ["protonet"]], ids=str)
def test_meta_gradient_is_exact_and_reaches_every_array(presets, float64):
    problem, weights, task = problem_and_task({"episode.shots": 2}, presets)
    # Noise breaks the ties that a blank background makes in max pooling.
    random = np.random.default_rng(0)
    task = task._replace(support=task.support + random.normal(0, 9, task.support.shape))
    task = task._replace(query=task.query + random.normal(0, 9, task.query.shape))
    loss = jax.jit(jax.value_and_grad(lambda w: problem.loss(w, task, 0.0)[0]))
    weights = jax.tree.map(lambda w, g: w - 0.01 * np.sign(g), weights, loss(weights)[1])
    gradient = loss(weights)[1]
    assert [path for path, g in jax.tree.leaves_with_path(gradient) if not np.abs(g).max() > 1e-10] == []
    for part in weights:
        direction = optax.tree.zeros_like(weights) | {
            part: jax.tree.map(lambda w: random.normal(size=w.shape), weights[part])
        }
        ahead, behind = (loss(optax.tree.add_scale(weights, size, direction))[0] for size in (1e-7, -1e-7))
        assert float(optax.tree.vdot(gradient, direction)) == pytest.approx(
            float(ahead - behind) / 2e-7, rel=1e-5, abs=1e-8
        )


def test_the_multi_step_loss_is_every_steps_at_first_and_then_the_last_alone():
    problem, weights, task = problem_and_task(presets=["maml++"])
    logits = jax.jit(lambda: problem.outputs(weights, task, True))()
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(task.query_labels, 3)).mean(1)
    loss = jax.jit(lambda progress: problem.loss(weights, task, progress)[0])
    np.testing.assert_allclose([loss(0.0), loss(0.5)], [losses[1:].mean(), losses[-1]], rtol=1e-5)


def test_training_on_more_ways_leaves_the_scored_episodes_alone():
    problem = PROBLEMS["classification"](tiny({"train.ways": 7}))
    drawn = {name: jax.eval_shape(tasks.draw, jax.random.key(0)) for name, tasks in problem.tasks.items()}
    assert {name: task.support.size for name, task in drawn.items()} == {"train": 7, "val": 3, "test": 3}
    with pytest.raises(UserError, match="learned head"):
        PROBLEMS["classification"](tiny({"train.ways": 7}, ["maml"]))


def test_meta_gradient_is_finite_on_blank_images():
    problem, weights, task = problem_and_task()
    blank = task._replace(support=np.full_like(task.support, 255), query=np.full_like(task.query, 255))
    gradient = jax.jit(jax.grad(lambda w: problem.loss(w, blank, 0.0)[0]))(weights)
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradient))


@pytest.mark.parametrize(("norm", "depends"), [("support", False), ("batch", True)])
def test_only_batch_normalisation_couples_queries(norm, depends):
    problem, weights, task = problem_and_task({"model.norm": norm})
    outputs = jax.jit(lambda task: problem.outputs(weights, task, True))
    others_changed = task._replace(query=np.concatenate([task.query[:1], task.query[1:] // 3]))
    assert np.allclose(outputs(task)[:, 0], outputs(others_changed)[:, 0], atol=1e-6) != depends
    assert problem.protocol["transductive"] == depends


def test_with_its_mirror_as_a_view_an_image_scores_as_its_mirror_does():
    def difference(views):
        problem, weights, task = problem_and_task(
            {"eval.views": views, "data.augment": True, "rule.name": "sgd"}
        )
        outputs = jax.jit(lambda task: problem.outputs(weights, task, True))
        mirrored = task._replace(support=task.support[:, :, ::-1], query=task.query[:, :, ::-1])
        return np.abs(outputs(task) - outputs(mirrored)).max()

    assert difference(2) < 1e-3 < 0.1 < difference(1)


def test_recomputing_changes_nothing(float64):
    def gradient(remat):
        problem, weights, task = problem_and_task({"rule.remat": remat, "rule.name": "sgd"})
        noisy = task._replace(query=task.query + np.random.default_rng(0).normal(0, 9, task.query.shape))
        return jax.jit(jax.value_and_grad(lambda w: problem.loss(w, noisy, 0.0)[0]))(weights)

    chex.assert_trees_all_close(gradient("always"), gradient("never"), rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize(("norm", "remat"), [("support", "always"), ("batch", "never")])
def test_running_the_fixed_stages_once_changes_nothing(norm, remat, float64, monkeypatch):
    def gradient(remat):
        changes = {"model.adapt": "backbone/block3/*,head/*", "model.norm": norm, "rule.remat": remat}
        problem, weights, task = problem_and_task(changes | {"rule.name": "sgd"})
        noisy = task._replace(query=task.query + np.random.default_rng(0).normal(0, 9, task.query.shape))
        return jax.jit(jax.value_and_grad(lambda w: problem.loss(w, noisy, 0.0)[0]))(weights)

    once = gradient(remat)
    monkeypatch.setattr(Classifier, "_moving_stages", lambda self, weights: range(4))
    chex.assert_trees_all_close(once, gradient("never"), rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("rule", ["lapid", "meta_sgd"])
def test_no_learned_array_depends_on_the_class_count(rule):
    classifier = Classifier.from_config(tiny({"rule.name": rule}))
    three, twenty = (jax.eval_shape(lambda n=ways: classifier.init(jax.random.key(0), n)) for ways in (3, 20))
    assert three == twenty


def test_logged_spectra_are_those_of_the_gradient_and_the_update():
    changes = {"rule.name": "meta_sgd", "model.adapt": "backbone/block2/kernel", "train.log_spectra": True}
    problem, weights, _ = problem_and_task(changes)
    plain = problem.watch(weights)
    assert plain["spectrum/task/update/mean"] == pytest.approx(plain["spectrum/task/gradient/mean"], rel=1e-3)
    # Rates that move one filter alone make an update of rank 1.
    masked = problem.watch(
        weights | {"rule": jax.tree.map(lambda r: r * np.array([1, 0, 0]), weights["rule"])}
    )
    assert [masked[f"spectrum/task/update/{name}"] for name in ("mean", "variance")] == pytest.approx(
        [1, 0], abs=1e-4
    )
    assert masked["spectrum/task/gradient/mean"] == plain["spectrum/task/gradient/mean"] > 1.2


def test_prototype_head_ranks_by_distance_to_class_means():
    classifier = Classifier.from_config(tiny({"rule.steps": 0}, ["protonet"]))
    features, labels = np.random.default_rng(0).normal(size=(6, 4)).astype("f4"), np.array([0, 0, 0, 1, 2, 2])
    head = classifier.head.start({}, features, jax.nn.one_hot(labels, 3))
    means = np.stack([features[labels == label].mean(0) for label in range(3)])
    distances = ((features[:, None] - means) ** 2).sum(-1)
    np.testing.assert_allclose(
        jax.nn.softmax(classifier.head.logits({}, head, features)), jax.nn.softmax(-distances), atol=1e-5
    )


# The rule, the head, and how the names of the adapted layers begin.
METHOD_PARTS = {
    "lapid": (
        "lapid",
        "cosine",
        ("backbone/block1", "backbone/block2", "backbone/block3", "backbone/block4", "head"),
    ),
    "recipe": ("lapid", "least_squares", ("head",)),
    "recipe_omniglot": ("lapid", "least_squares", ("head",)),
    "anil": ("sgd", "learned", ("head",)),
    "baseline": ("sgd", "zero", ("head",)),
    "modgrad": ("modgrad", "learned", ("backbone/block3", "backbone/block4", "head")),
    "modgrad_resnet34": ("modgrad", "learned", ("backbone/block4_2", "head")),
    "modgrad_wrn": ("modgrad", "learned", ("backbone/block3_3", "head")),
}


@pytest.mark.parametrize("preset", METHOD_PARTS)
def test_a_preset_adapts_what_its_method_does(preset):
    config = tiny(presets=[preset])
    classifier = Classifier.from_config(config)
    names = classifier.adapted_names(jax.eval_shape(lambda: classifier.init(jax.random.key(0), 3)))
    layers = sorted({"/".join(name.split("/")[:-1][:2]) for name in names})
    assert (config.rule.name, config.model.head, tuple(layers)) == METHOD_PARTS[preset]


@pytest.mark.parametrize("preset", PRESETS)
def test_every_presets_loss_depends_on_all_that_it_learns(preset):
    config = tiny(presets=[preset])
    problem = PROBLEMS[config.problem](config)
    tasks, weights = problem.tasks["train"], jax.eval_shape(problem.init, jax.random.key(0))

    def loss(weights):
        task = tasks.load(jnp.asarray(tasks.store), tasks.draw(jax.random.key(0)))
        return problem.loss(weights, task, 0.0)[0]

    program = jax.make_jaxpr(loss)(weights)
    _, used = partial_eval.dce_jaxpr(program.jaxpr, [True])
    idle = {
        name.partition("/")[0]
        for name, is_used in zip(named_arrays(weights), used, strict=True)
        if not is_used
    }
    measures_stats = config.problem == "supervised" or config.model.norm == "running"
    assert program.out_avals[0].shape == () and idle == ({"stats"} if measures_stats else set())
