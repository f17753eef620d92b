"""Tasks of any shape and from several sources, and the head and generator that serve them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import tiny, write_classes
from test_classifier import problem_and_task

from lapid_jax import adapt, load_rule, rules, run_folder
from lapid_jax.data import augmentation, episodes
from lapid_jax.data.episodes import UNUSED
from lapid_jax.data.images import Pixels
from lapid_jax.data.sources import Division, source_of
from lapid_jax.errors import UserError
from lapid_jax.learners import turns
from lapid_jax.learners.classifier import Classifier
from lapid_jax.models import Conv4
from lapid_jax.models.heads import HEADS
from lapid_jax.models.readouts import Readout
from lapid_jax.predict.models import model_of
from lapid_jax.problems import PROBLEMS
from lapid_jax.report.summary import describe
from lapid_jax.training import evaluate, load_trained, train

SQUARES = {"model.head": "least_squares", "model.readouts": "4x1,2x2,3x1", "model.adapt": "head/*"}
SQUARES |= {"rule.wide": True, "rule.learning_rate": 0.5, "rule.inputs": "gradient_contrast,weight_norm,loss"}


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def test_a_readout_is_the_mean_of_each_cell():
    x = np.random.default_rng(0).normal(size=(5, 5, 3, 2)).astype("f4")
    doubled = x.repeat(2, 0).repeat(2, 1).reshape(2, 5, 2, 5, 3, 2).mean((1, 3))
    np.testing.assert_allclose(
        Readout(1, "x2").of(x), unit(doubled.transpose(2, 0, 1, 3).reshape(3, -1)), atol=1e-6
    )


@pytest.mark.parametrize("size", [16, 28, 84])
def test_the_groups_are_where_the_backbone_says(size):
    network = Conv4(filters=3, readouts=("4x2", "1x3", "3x9"))
    images = np.random.default_rng(0).normal(size=(2, size, size, 1)).astype("f4")
    features = jax.jit(lambda: network.init_with_output(jax.random.key(0), network.prepare(images))[0])()
    *parts, rest = np.split(features, np.cumsum(list(network.groups(size).values())), 1)
    assert not rest.size
    np.testing.assert_allclose([np.linalg.norm(part, axis=1) for part in parts], 1, rtol=1e-3)


@pytest.mark.parametrize("labels", [[0, 0, 0, 1, 2, 2], [0, 1], np.arange(40) % 20], ids=len)
def test_least_squares_reaches_the_closed_form_with_curvature_of_at_most_one(labels, float64):
    labels, head = np.array(labels), HEADS["least_squares"].for_groups({"a": 3, "b": 5})
    features, one_hot = (
        np.random.default_rng(0).normal(size=(len(labels), 8)),
        np.eye(max(labels) + 1)[labels],
    )
    shares = 1 / np.bincount(labels)[labels] / one_hot.shape[1]
    rows = np.hstack([unit(part) for part in np.split(features - shares @ features, [3], 1)])
    root = np.sqrt(shares)[:, None]
    expected = rows @ np.linalg.lstsq(root * rows, root * (one_hot - 1 / one_hot.shape[1]), rcond=1e-6)[0]

    start = head.start({}, features, one_hot)
    fixed = {"constants": start.pop("constants")}
    fitted = adapt(lambda part: head.loss(part | fixed, features, one_hot), start, optax.sgd(1.9), 20_000)
    np.testing.assert_allclose(head.logits({"log_scale": 0.0}, fitted | fixed, features), expected, atol=1e-5)
    assert 0.3 < np.linalg.norm(fixed["constants"]["factor"] * root * rows, 2) ** 2 < 1 + 1e-6


def test_a_leak_shrinks_the_weights_and_wide_factors_reach_twenty():
    rule, params = rules.lapid(learning_rate=0.1, terms="p", wide=True, leak=0.5), jnp.array([1.0, -2.0])
    learned = rule.init(jax.random.key(0), params)

    def step(output):
        generator = learned["generator"] | {"output_bias": jnp.array([output, 0.0])}
        tx = rule.optimizer(learned | {"generator": generator})
        updates, state = tx.update(jnp.ones(2), tx.init(params), params)
        return np.asarray(params + updates), state.saturation

    for output, factor, saturated in [(0.0, 1, 0), (1e3, np.exp(3), 0.5)]:
        np.testing.assert_allclose(step(output)[0], np.exp(-0.5) * params - 0.1 * factor, rtol=1e-5)
        assert step(output)[1] == saturated


def test_varied_episodes_take_every_shape_and_show_no_other_image():
    tasks = PROBLEMS["classification"](tiny({"episode.vary": True, "episode.shots": 3})).tasks["val"]
    drawn = jax.device_get(jax.jit(jax.vmap(tasks.draw))(jax.random.split(jax.random.key(0), 6000)))
    shots = (drawn.support_labels[..., None] == np.arange(3)).sum(1)
    assert set(map(tuple, shots)) == {(a, b, c) for a in (1, 2, 3) for b in (1, 2, 3) for c in range(4)}
    np.testing.assert_array_equal((drawn.query_labels[..., None] == np.arange(3)).sum(1), 2 * (shots > 0))
    for rows, labels in [*zip(drawn.support, drawn.support_labels, strict=True)][:100]:
        assert set(rows) == set(rows[labels != UNUSED]) and len(set(rows)) == np.sum(labels != UNUSED)


@pytest.mark.parametrize(
    "head", [SQUARES, {"model.head": "zero", "rule.name": "pid"}], ids=["squares", "zero"]
)
def test_a_padded_task_is_scored_as_the_small_task(head, float64):
    changes = head | {
        "episode.shots": 2,
        "episode.vary": True,
        "model.norm": "frozen",
        "model.init_from": "unread",
    }
    problem, weights, task = problem_and_task(changes)
    weights = jax.tree.map(lambda x: x + 0.1 * np.sin(np.arange(x.size)).reshape(x.shape) ** 2, weights)
    task = task._replace(
        support_labels=np.array([0, 0, 1, -1, -1, -1]), query_labels=np.array([0, 0, 1, 1, -1, -1])
    )
    small = task._replace(
        support=task.support[:3], support_labels=task.support_labels[:3], query=task.query[:4]
    )
    classifier = Classifier.from_config(tiny(changes | {"model.filters": 3, "episode.vary": False}))
    logits = jax.jit(lambda: classifier.query_logits(weights, small, 2, False)[0])()
    loss, outcome = jax.jit(lambda: problem.loss(weights, task, 0.0))()
    np.testing.assert_allclose(loss, optax.softmax_cross_entropy(logits, np.eye(2)[[0, 0, 1, 1]]).mean())
    assert outcome.metric == np.mean(logits.argmax(1) == np.array([0, 0, 1, 1]))


def test_folds_are_the_episodes_that_the_same_images_could_have_made(float64):
    changes = SQUARES | {"episode.shots": 2, "model.norm": "frozen", "model.init_from": "unread"}
    plain, weights, task = problem_and_task(changes)
    folded = problem_and_task(changes | {"train.folds": 2})[0]
    swapped = task._replace(support=task.query, query=task.support)
    each = jax.jit(lambda task: plain.loss(weights, task, 0.0)[0])
    both = jax.jit(lambda: folded.loss(weights, task, 0.0)[0])()
    np.testing.assert_allclose(both, (each(task) + each(swapped)) / 2)
    assert each(task) != each(swapped)
    thinned = problem_and_task(changes | {"train.folds": 2, "train.fewer_shots": True})[0]
    one_shot = task._replace(support=task.support[::2], support_labels=task.support_labels[::2])
    np.testing.assert_allclose(
        jax.jit(lambda: thinned.loss(weights, task, 0.0)[0])(), (each(one_shot) + each(swapped)) / 2
    )


def test_orientations_have_their_labels_and_weigh_alike():
    images = np.zeros((20, 2, 2, 1), np.float32)
    images[:, 0, 0] = 1
    upright, others = images.reshape(20, 4), turns.turned(images).reshape(-1, 4)
    # A quarter turn takes the lit pixel from the top left to the bottom left.
    corners = np.eye(4)[:, [0, 2, 3, 1]]
    reader = {"hidden_kernel": corners, "hidden_bias": 0, "output_kernel": 1000 * np.eye(4), "output_bias": 0}
    assert len(others) == 6 and turns.turn_loss(reader, upright, others) < 1e-3
    always_upright = reader | {"output_kernel": np.zeros((4, 4)), "output_bias": np.log([3, 1, 1, 1])}
    assert turns.turn_loss(always_upright, upright, others) == pytest.approx(np.log(2 * 6**3) / 4)


def test_jitter_keeps_grey_grey_and_stays_within_its_strength():
    jittered = augmentation.jitter(jax.random.key(0), np.full((500, 2, 2, 3), 100, np.uint8), 0.3)
    assert np.ptp(np.asarray(jittered), (1, 2, 3)).max() < 1e-3
    assert 70 <= jittered.min() < 72 and 128 < jittered.max() <= 130


def test_running_statistics_are_the_whole_tasks_and_scoring_uses_the_stored_ones(float64):
    problem, weights, task = problem_and_task(SQUARES | {"model.norm": "running"})
    loss, outcome = jax.jit(lambda: problem.loss(weights, task, 0.0))()
    outputs = jax.jit(lambda stats, task: problem.outputs(weights | {"stats": stats}, task, False)[0])
    logits = outputs(outcome.stats, task)
    np.testing.assert_allclose(loss, optax.softmax_cross_entropy(logits, np.eye(3)[task.query_labels]).mean())
    others_changed = task._replace(query=np.concatenate([task.query[:1], task.query[1:] // 3]))
    np.testing.assert_allclose(outputs(outcome.stats, others_changed)[0], logits[0], atol=1e-9)
    assert not np.allclose(outputs(weights["stats"], task), logits)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixture")
    write_classes(root / "colours", [f"colour {n}" for n in range(15)], count=5)
    return {
        "data.name": "mixture",
        "data.path": str(root),
        "data.sources": "glyphs,colours",
        "data.weights": "3,1",
    }


def test_each_episode_comes_from_one_source_as_often_as_its_weight_says(mixture):
    problem = PROBLEMS["classification"](tiny(mixture))
    own = PROBLEMS["classification"](tiny())
    assert set(own.classes["train"]) < set(problem.classes["train"])
    tasks, glyphs = problem.tasks["train"], own.tasks["train"].store
    np.testing.assert_array_equal(tasks.store[: len(glyphs)], glyphs)
    drawn = jax.jit(jax.vmap(tasks.draw))(jax.random.split(jax.random.key(0), 2000))
    is_glyph = np.hstack([drawn.support, drawn.query]) < len(glyphs)
    assert (is_glyph.all(1) == is_glyph.any(1)).all() and is_glyph.mean() == pytest.approx(0.75, abs=0.03)
    batches = PROBLEMS["supervised"](tiny(mixture, ["pretrain"])).tasks["train"]
    rows = jax.jit(jax.vmap(batches.draw))(jax.random.split(jax.random.key(0), 100)).support
    assert np.mean(rows < len(glyphs)) == pytest.approx(0.75, abs=0.03)


def test_a_class_that_one_source_trains_on_is_scored_in_no_other(tmp_path):
    for name, count in (("few", 30), ("many", 90)):
        write_classes(tmp_path / name, [f"class {n}" for n in range(count)], seed=count)
    config = tiny(
        {"data.name": "mixture", "data.path": str(tmp_path), "data.sources": "many,few", "episode.ways": 2}
    )
    data = source_of(config).open(Pixels.read(config).shape, Division(0, 2))
    seen = {*data["train"].names, *data["val"].names}
    left_out = sum(name in seen for name in data["test"].names)
    protocol = PROBLEMS["classification"](config, splits=("train",)).protocol
    assert protocol["seen_classes_left_out"] == left_out > 0


@pytest.mark.parametrize("head", ["cosine", "prototype"])
def test_a_rule_sees_nothing_of_an_unused_class(head):
    changes = {"episode.vary": True, "model.head": head, "model.adapt": "head/*", "model.filters": 3}
    _, weights, task = problem_and_task(changes)
    fit = Classifier.from_config(tiny(changes)).fit
    seen = jax.jit(
        lambda: fit(weights, task.support, np.array([0, 1, -1]), 3, lambda _, step: step.params)[1]
    )()
    assert all(not layer[..., 2].any() and layer[..., :2].any() for layer in seen.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.weights": "1"}, "a number for each"),
        ({"data.sources": "glyphs,glyphs"}, "each once"),
        ({"data.sources": "glyphs,nowhere"}, "nowhere does not exist"),
        ({"train.ways": 12}, "colours has 9 classes in the train split"),
        ({"episode.vary": True, "train.folds": 2}, "train.folds must be 1"),
        ({"episode.vary": True, "model.head": "learned"}, "learned head"),
        ({"model.norm": "running"}, "one source's statistics"),
        ({"train.folds": 4}, "must be at most"),
        ({"train.folds": 2}, "model.adapt=head"),
        ({"model.readouts": "5x1"}, "block from 1 to 4"),
    ],
)
def test_what_cannot_work_is_named(mixture, changes, message):
    with pytest.raises(UserError, match=message):
        problem, weights, task = problem_and_task(mixture | changes)
        jax.eval_shape(problem.loss, weights, task, 0.0)


def test_a_run_on_mixed_tasks_predicts_as_it_was_trained(mixture, tmp_path):
    config = tiny(mixture | SQUARES | {"episode.vary": True, "episode.shots": 2})
    results = train(config, tmp_path)
    assert results["per_step"][-1] > results["per_step"][0] + 0.2 and "up to 3-way 2-shot" in describe(
        results
    )
    watched = run_folder.read_metrics(tmp_path)[-1]
    gains = run_folder.read_inspection(tmp_path)["gains"]
    assert watched["gains/saturation"] == 0 < watched["gains/spread"] and gains.shape == (16, 2, 3, 3)
    assert load_rule(tmp_path).init({f"head/{name}": jnp.ones(2) for name in ("2x2", "3x1", "4x1")})

    problem = PROBLEMS["classification"](config)
    weights = load_trained(tmp_path).models(jax.eval_shape(problem.init, jax.random.key(0)))[0]
    tasks = problem.tasks["test"]
    task = episodes.load(tasks.store, jax.jit(tasks.draw)(jax.random.key(0)))
    task = task._replace(support=task.support[[0, 1, 2] * 2], support_labels=np.array([0, 0, 1, -1, -1, -1]))
    expected = jax.nn.softmax(jax.jit(lambda: problem.outputs(weights, task, False))()[0])[:, :2]
    model = model_of(load_trained(tmp_path), 2)
    predicted = jax.nn.softmax(model.score(model.fit(task.support[:3], np.array([0, 0, 1])), task.query)[0])
    np.testing.assert_allclose(predicted, expected, atol=1e-4)
    # One source alone keeps its own test classes, of which training saw none.
    assert evaluate(tmp_path, {"data.name": "glyphs"})["protocol"]["seen_classes_left_out"] == 0
