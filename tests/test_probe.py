"""The classifier that `predict` fits to pretrained features, and the tasks that its rule is trained on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lapid_jax.config import load_config
from lapid_jax.data import domains, feature_cache
from lapid_jax.data.episodes import UNUSED
from lapid_jax.learners.adaptation import Adaptation
from lapid_jax.learners.probe import Probe
from lapid_jax.predict import assessment

GROUPS = {"narrow": 5, "wide": 40}


def probe_and_weights(**changes):
    config = load_config("predict", {f"rule.{key}": value for key, value in changes.items()})
    probe = Probe(GROUPS, Adaptation.from_config(config))
    return probe, probe.init(jax.random.key(0))


def examples(count, seed=0):
    labels = np.sort(np.arange(count) % 4 % 3)
    means = np.random.default_rng(0).normal(size=(3, 1, 45))
    return (means[labels] + np.random.default_rng(seed).normal(size=(count, 2, 45))).astype(
        np.float32
    ), labels


@pytest.mark.parametrize("count", [12, 300], ids=["in the span of the examples", "a chunk at a time"])
def test_plain_steps_follow_the_closed_form_of_gradient_descent(count):
    probe, weights = probe_and_weights(terms="p", generated="p", steps=6)
    (support, labels), queries = examples(count), examples(7, seed=1)[0][:, 0]
    shares = np.repeat(1 / np.bincount(labels)[labels] / 6, 2)
    rows = support.reshape(-1, 45).astype(np.float64)
    scales = probe._measure(weights["head"], jnp.asarray(support), jnp.asarray(labels), 3).scales

    def scaled(x):
        parts = zip(np.split(x - shares @ rows, [5], 1), scales.values(), strict=True)
        return np.hstack([part / np.linalg.norm(part, axis=1, keepdims=True) * float(s) for part, s in parts])

    x, targets = scaled(rows), np.repeat(np.eye(3)[labels], 2, 0) - 1 / 3
    hessian = x.T * shares @ x
    assert 0.3 < np.linalg.eigvalsh(hessian).max() < 1.05
    kernel = sum(np.linalg.matrix_power(np.eye(45) - hessian, n) for n in range(6)) @ (x.T * shares @ targets)
    fitted, losses = jax.jit(probe.fit, static_argnums=3)(weights, support, labels, 3)
    np.testing.assert_allclose(
        fitted.sharpness * probe.scores(fitted, queries), 10 * scaled(queries) @ kernel, atol=0.03
    )
    assert (np.diff(losses) < 0).all()


def test_training_sees_what_predict_computes_whatever_the_padding():
    probe, weights = probe_and_weights(steps=4)
    weights = jax.tree.map(lambda x: x + 0.05 * jax.random.normal(jax.random.key(1), x.shape), weights)
    (support, labels), queries = examples(9), examples(7, seed=1)[0][:, 0]
    fitted = jax.jit(probe.fit, static_argnums=3)(weights, support, labels, 3)[0]
    padded = np.concatenate([support, examples(4, seed=2)[0]]), np.append(labels, [UNUSED] * 4)
    logits = jax.jit(probe.query_logits, static_argnums=(4, 5))(weights, *padded, queries, 5, False)[0]
    np.testing.assert_allclose(logits[:, :3], fitted.sharpness * probe.scores(fitted, queries), atol=0.02)
    assert (logits[:, 3:] < -1000).all()


@pytest.mark.parametrize("ways", [2, 80])
def test_examples_score_about_one_however_many_classes(ways):
    probe, weights = probe_and_weights(steps=2)
    support = np.random.default_rng(0).normal(size=(ways, 1, 45)).astype(np.float32)
    fitted = jax.jit(probe.fit, static_argnums=3)(weights, support, np.arange(ways), ways)[0]
    assert np.diag(probe.scores(fitted, support[:, 0])).mean() == pytest.approx(1 - 1 / ways, abs=0.01)


def test_tasks_have_any_shape_and_keep_to_one_domain():
    counts = np.zeros((2, domains.MAX_CLASSES), np.int32)
    counts[0, :2], counts[1, :60] = (60, 55), np.arange(60) % 7 + 2
    starts = counts.cumsum().reshape(counts.shape) - counts
    owner = np.repeat(np.arange(counts.size), counts.ravel())
    pool = domains.Pool(np.zeros((counts.sum(), 1, 1)), starts, counts, "")
    drawn = jax.vmap(lambda key: domains.AnyShape().draw(key, pool))(jax.random.split(jax.random.key(0), 400))
    ways, shots = set(), set()
    for support, labels, queries, truth, *_ in zip(*jax.device_get(drawn), strict=True):
        rows = np.concatenate([support[labels != UNUSED, 0], queries[truth != UNUSED]])
        pairs = set(
            zip(np.concatenate([labels[labels != UNUSED], truth[truth != UNUSED]]), owner[rows], strict=True)
        )
        assert len(set(rows)) == len(rows) and len(set(owner[rows] // domains.MAX_CLASSES)) == 1
        assert (
            len(pairs) == len(set(owner[rows])) == len(set(labels) - {UNUSED}) == len(set(truth) - {UNUSED})
        )
        ways.add(len(pairs))
        shots.update(np.bincount(labels[labels != UNUSED]))
    assert min(ways) == 2 and max(ways) > 45 and min(shots) == 1 and max(shots) > 45


def test_logits_that_are_three_times_too_sharp_are_calibrated():
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(2000, 3))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    left_out = assessment.LeftOut(np.arange(2000), 3 * logits, np.zeros(2000))
    assert assessment.sharpening(left_out, labels, doubt=0.7) == pytest.approx(1 / 3, rel=0.1)


def test_an_assessment_counts_classes_alike_and_names_what_is_wrong():
    labels, guesses = np.array([0] * 6 + [1] * 2 + [2] * 2), np.array([0] * 6 + [1, 2] + [1, 2])
    logits = np.eye(3)[guesses] * np.array([5] * 8 + [1, 5])[:, None]
    left_out = assessment.LeftOut(np.arange(10), logits, np.zeros(10))
    found = assessment.assess(left_out, 1.0, labels, "abc", [f"{n}.png" for n in range(10)])
    assert found.accuracy == pytest.approx(2 / 3) and found.confusions == [("b", "c", 2, 4)]
    assert [suspect[:3] for suspect in found.suspects] == [("7.png", "b", "c")]


def test_one_large_class_among_single_examples_is_not_assessed():
    labels = np.array([0] * 6 + [1, 2])
    folds = assessment.folds_of(labels, [bytes([n]) for n in range(8)])
    assert assessment.leave_out(labels, folds, lambda _, places: (places, places)) is None


def test_a_job_just_too_large_for_the_cache_still_finds_most_of_its_features(monkeypatch, tmp_path):
    monkeypatch.setenv("LAPID_CACHE", str(tmp_path))
    monkeypatch.setattr(feature_cache, "MAX_ROWS", 60)
    keys, missed = [bytes([n]) for n in range(62)], 0
    for key in keys * 2:
        if not feature_cache.recall([key]):
            feature_cache.remember({key: key})
            missed += 1
    assert missed < 62 + 40 and len(feature_cache.recall(keys)) == 60


def test_a_picture_and_its_repeat_are_left_out_together():
    folds = assessment.folds_of(np.array([0, 0, 0, 1, 1]), [b"x", b"y", b"x", b"z", b"z"])
    assert folds.tolist() == [0, 1, 0, UNUSED, UNUSED]
