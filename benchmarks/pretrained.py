"""Scores `predict` beside other classifiers on the same tasks, and checks what it says of itself.

python benchmarks/pretrained.py DOMAIN [DOMAIN ...] [--weights NAME] [--rules RUN ...]

Each domain is a folder of classes that the rules never saw.
"""

import argparse
import collections
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from run import table
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from lapid_jax.data import domains
from lapid_jax.learners.encoder import SHAPE, Encoder, Features
from lapid_jax.predict import fitting
from lapid_jax.predict.models import DEFAULT_WEIGHTS, model_of, shipped_model
from lapid_jax.training import load_trained, runtime

MOST_WAYS, QUERIES, BINS = 20, 12, 10
PENALTIES = (0.01, 0.1, 1.0)


class Task(NamedTuple):
    support: np.ndarray
    labels: np.ndarray
    queries: np.ndarray
    truth: np.ndarray
    strangers: np.ndarray
    """Images of the classes that were not drawn."""


def tasks(classes, ways, shots, count):
    random = np.random.default_rng(0)
    for _ in range(count):
        shuffled = [random.permutation(classes[index]) for index in random.permutation(len(classes))]
        queries = [rows[shots : shots + QUERIES, :1] for rows in shuffled]
        yield Task(
            np.concatenate([rows[:shots] for rows in shuffled[:ways]]),
            np.repeat(np.arange(ways), shots),
            np.concatenate(queries[:ways]),
            np.repeat(np.arange(ways), [len(rows) for rows in queries[:ways]]),
            np.concatenate([queries[0][:0], *queries[ways:]]),
        )


def grouped(task, groups):
    """Each group's support rows, with their copies, and its queries: centred, and of length 1."""
    borders = np.cumsum(list(groups.values()))[:-1]
    support, queries = task.support.astype(np.float32), task.queries[:, 0].astype(np.float32)
    centre = support.mean((0, 1))
    parts = (np.split(x - centre, borders, 1) for x in (support.reshape(-1, len(centre)), queries))
    return {name: (normalize(a), normalize(b)) for name, a, b in zip(groups, *parts, strict=True)}


def baselines(task, groups):
    """Each one's guesses. The first two see no copies, and only the last block's class token or mean."""
    parts, views = grouped(task, groups), task.support.shape[1]
    support, queries = parts["12cls" if "12cls" in parts else "4x1"]
    one_hot = np.eye(task.labels.max() + 1)[task.labels]
    yield "Class means", (queries @ normalize(one_hot.T @ support[::views]).T).argmax(1)
    yield "Logistic regression", LogisticRegression(C=10).fit(support[::views], task.labels).predict(queries)
    gram, cross = (np.mean([pair[side] @ pair[0].T for pair in parts.values()], 0) for side in (0, 1))
    for penalty in PENALTIES:
        duals = np.linalg.solve(gram + penalty * np.eye(len(gram)), np.repeat(one_hot, views, 0))
        yield f"Ridge, λ = {penalty}", (cross @ duals).argmax(1)


def accuracies(data, groups, models, count):
    lines = []
    for shots in (1, 5, 20):
        for domain, classes in data.items():
            if min(map(len, classes)) <= shots:
                continue
            ways, scores = min(len(classes), MOST_WAYS), collections.defaultdict(list)
            for task in tasks(classes, ways, shots, count):
                guesses = dict(baselines(task, groups))
                for name, model in models.items():
                    learned = fitting.Learned(model(ways), model(ways).fit(task.support, task.labels))
                    guesses[name] = learned.logits(task.queries)[0].argmax(1)
                for name, guess in guesses.items():
                    scores[name].append(100 * np.mean(guess == task.truth))
            lines.append(
                [f"{domain}, {ways}-way", str(shots), *(f"{np.mean(x):.1f}" for x in scores.values())]
            )
    table(["Domain", "Shots", *scores], lines)


def calibration_error(confidence, right):
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return np.abs(np.bincount(bins, confidence - right)).sum() / len(right)


def trust(data, model, ways, shots, count):
    """One line, over the tasks of all domains."""
    seen = collections.defaultdict(list)
    for task in (task for classes in data.values() for task in tasks(classes, ways, shots, count)):
        names, digests = [*map(str, range(len(task.labels)))], [row[0].tobytes() for row in task.support]
        learned, assessment = fitting.fit(model, task.support, task.labels, digests, names[:ways], names)
        probabilities, matches = learned.probabilities(task.queries)
        seen["confidence"].extend(probabilities.max(1))
        seen["right"].extend(right := probabilities.argmax(1) == task.truth)
        strangers = learned.probabilities(task.strangers)[1]
        seen["auroc"].append(roc_auc_score([1] * len(matches) + [0] * len(strangers), [*matches, *strangers]))
        if assessment:
            seen["error"].append(assessment.accuracy - right.mean())
            seen["covered"].append(assessment.interval[0] <= right.mean() <= assessment.interval[1])
            seen["accused"].append(len(assessment.suspects) / len(names))
            wrong = np.where(np.arange(len(names)) == 0, 1, task.labels)
            suspects = fitting.fit(model, task.support, wrong, digests, names[:ways], names)[1].suspects
            seen["caught"].append("0" in [suspect.example for suspect in suspects])
    error = calibration_error(np.array(seen["confidence"]), np.array(seen["right"]))
    shares = [seen[name] for name in ("right", "confidence", "error")]
    shares += [np.abs(seen["error"]), *(seen[name] for name in ("covered", "caught", "accused"))]
    percents = [f"{100 * np.mean(share):.1f}" if len(share) else "–" for share in shares]
    return [
        str(ways),
        str(shots),
        *percents[:2],
        f"{error:.3f}",
        f"{np.mean(seen['auroc']):.2f}",
        *percents[2:],
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("domains", nargs="+", type=Path)
    parser.add_argument("--weights", default=DEFAULT_WEIGHTS)
    parser.add_argument("--rules", nargs="*", default=[], type=Path, help="other runs on the same features")
    parser.add_argument("--tasks", type=int, default=20, help="of each domain and shape")
    parser.add_argument("--only", choices=["accuracy", "trust"])
    args = parser.parse_args()
    runtime.start()
    shipped = functools.cache(functools.partial(shipped_model, args.weights))
    models = {"`predict`": shipped}
    models |= {
        run.name: functools.cache(functools.partial(model_of, load_trained(run))) for run in args.rules
    }
    settings = Features.read(shipped(2).trained.config)
    encoder = Encoder(shipped(2).pretrained, settings.readouts)
    data = {
        path.name: [encoder(images, settings.copies) for images in domains.classes_in(path, SHAPE)]
        for path in args.domains
    }
    if args.only != "trust":
        accuracies(data, encoder.groups, models, args.tasks)
    if args.only != "accuracy":
        header = ["Ways", "Shots", "Right", "Mean probability", "Calibration error", "AUROC"]
        header += [
            "Estimate's bias",
            "Its mean error",
            "In its interval",
            "Wrong labels named",
            "Others named",
        ]
        table(
            header,
            [trust(data, shipped(ways), ways, shots, args.tasks) for ways in (2, 5) for shots in (1, 5)],
        )


if __name__ == "__main__":
    main()
