"""Rewrites the tables of `docs/results.md` from `experiments/results`, and with `--figures` its figures.
It also rewrites the table of `docs/keys.md`.

A table stands between `<!-- results STUDY -->` and `<!-- end -->`. With `<!-- results STUDY by KEY ... -->`
it has a column for each value of those config keys. `by seed` gives test scores, with their mean and spread,
`by protocol` adds the parts of the released protocol one at a time, and `by domain` gives the scores on folders,
from runs that are named `DOMAIN_seedN`.
"""

import collections
import itertools
import re
import shutil
import sys
import tempfile
from pathlib import Path

from lapid_jax.report import keys, report
from lapid_jax.report.paired import paired
from lapid_jax.report.rows import collect
from lapid_jax.report.summary import format_score, protocol_label

RESULTS = Path(__file__).resolve().with_name("results")
PAGE = RESULTS.parents[1] / "docs/results.md"
KEYS = PAGE.with_name("keys.md")
FIGURES = {"noise": ["noise.png", "spectra.png"]}


def markdown(header, lines):
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def score(row):
    metric = row.first["metric"]
    mean, interval = row.values(metric).mean(), row.values("ci95").mean()
    if metric == "mse" or not interval >= 0:
        return format_score(metric, float(f"{mean:.3g}"), float(f"{interval:.2g}"))
    factor = 100 if metric == "accuracy" else 1
    return f"{factor * mean:.1f} ± {factor * interval:.1f}"


def episodes(row):
    views = row.first["protocol"].get("views", 1)
    return f"{row.first['episodes']} {row.first['protocol']['split']}" + f", {views} views" * (views > 1)


def link(row, text):
    return f"[{text}](../experiments/results/{row.results[0].folder.relative_to(RESULTS)}/config.json)"


def training_time(row):
    seconds = row.values("train_seconds").mean()
    return f"{seconds // 60:.0f}:{int(seconds % 60):02d}"


def method(row, apart_from=()):
    """Its name, and the settings that the study's other runs of the method do not share."""
    settings = row.results[0].settings
    if settings.get("model.readouts") and not settings["rule.steps"]:
        return f"Class means on {', '.join(settings['model.readouts'])}"
    notes = ", ".join(
        f"`{key}={value}`" for key, value in row.details.items() if not key.endswith(tuple(apart_from))
    )
    return row.method + f" ({notes})" * bool(notes)


def listed(rows):
    def line(row):
        metric = row.first["metric"]
        steps = row.values("per_step").mean(0) * (100 if metric == "accuracy" else 1)
        return [
            link(row, row.results[0].folder.name),
            row.task,
            row.method,
            episodes(row),
            score(row),
            ", ".join(f"{value:.3g}" if metric == "mse" else f"{value:.1f}" for value in steps),
            training_time(row),
        ]

    return markdown(
        ["Run", "Task", "Method", "Episodes", "Score", "By inner step, from 0", "Training, min:s"],
        map(line, rows),
    )


def pivoted(rows, keys):
    cells = collections.defaultdict(dict)
    for row in rows:
        column = tuple(row.results[0].settings[key] for key in keys)
        cells[method(row, keys)][column] = link(row, score(row))
    columns = sorted({column for line in cells.values() for column in line})
    header = [", ".join(f"`{key}`" for key in keys), *(", ".join(f"{v:g}" for v in c) for c in columns)]
    header[0] += f" ({', '.join(sorted(set(map(episodes, rows))))} episodes)"
    return markdown(header, ([name, *(line.get(c, "–") for c in columns)] for name, line in cells.items()))


def differences(rows):
    """Each row's paired difference from the first, in points."""
    return [
        f"{100 * pair[1].mean:+.1f} ± {100 * pair[1].interval:.1f}".replace("-", "−") if pair else "–"
        for pair in paired(rows, None)
    ]


def by_seed(rows):
    """Accuracies, best first."""
    seeds = sorted({result.settings["seed"] for row in rows for result in row.results})

    def line(row):
        scores = 100 * row.values("accuracy")
        each = {
            result.settings["seed"]: link(row._replace(results=[result]), f"{value:.1f}")
            for result, value in zip(row.results, scores, strict=True)
        }
        spread = f"{scores.std(ddof=1):.1f}" if len(scores) > 1 else "–"
        return [method(row), score(row), spread, *(each.get(seed, "–") for seed in seeds), training_time(row)]

    header = [f"Mean ({episodes(rows[0])} episodes)", "SD over seeds", *(f"Seed {seed}" for seed in seeds)]
    ranked = sorted(rows, key=lambda row: -row.values("accuracy").mean())
    header, lines = ["Method", *header, "Training, min:s"], [*map(line, ranked)]
    if ranked[0].first["episode_scores"]:
        header.append("Paired difference")
        lines = [[*cells, gap] for cells, gap in zip(lines, differences(ranked), strict=True)]
    return markdown(header, lines)


def by_domain(rows):
    """The rule with most seeds first, and then each other method's paired difference from it."""
    domains = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: (-len(row.results), method(row, ["digest"]))):
        domains[row.results[0].folder.name.partition("_")[0]].append(row)

    def line(name, scored):
        gaps = [f"{score(row)} ({gap})" for row, gap in zip(scored, differences(scored), strict=True)]
        return [link(scored[0], name), score(scored[0]), *gaps[1:]]

    first = next(iter(domains.values()))
    header = [f"Domain ({episodes(first[0])} episodes)", *(method(row, ["digest"]) for row in first)]
    return markdown(header, itertools.starmap(line, sorted(domains.items())))


def by_protocol(rows):
    """Each score after the first comes with its gain over the one before."""

    def parts(row):
        protocol = row.first["protocol"]
        return protocol["transductive"], protocol["models"] > 1, not protocol["distinct_classes"]

    def line(task):
        scored = {parts(row): row for row in rows if row.task == task}
        stages = [scored[tuple(part < count for part in range(3))] for count in range(4)]
        gains = [
            f"{score(row)} ({100 * (row.first['accuracy'] - before.first['accuracy']):+.1f})"
            for before, row in itertools.pairwise(stages)
        ]
        first = stages[0]
        return [link(first, task), score(first), *gains, f"{100 * first.published:.2f}", training_time(first)]

    added = ["With `batch` normalisation", "And five checkpoints", "And repeated classes: released"]
    header = [f"Task ({episodes(rows[0])} episodes)", "Standard", *added, "Printed", "Training, min:s"]
    return markdown(header, map(line, sorted({row.task for row in rows})))


def conditions(row, keys, seeds):
    protocol = protocol_label(row.first["protocol"] | {"split": "test", "views": 1})
    run = f"{seeds} seed{'s' * (seeds > 1)}; {row.first['machine']}."
    return run if keys == "protocol" else f"Protocol: {protocol}; {run}"


def table(match):
    rows = sorted(
        collect([RESULTS / match["study"]]), key=lambda row: (row.results[0].folder, row.task, episodes(row))
    )
    if match["keys"] == "seed":
        rows = [row for row in rows if row.first["protocol"]["split"] == "test"]
        body = by_seed(rows)
    elif match["keys"] == "domain":
        rows = [row for row in rows if row.results[0].settings["data.name"] == "folder"]
        body = by_domain(rows)
    elif match["keys"] == "protocol":
        body = by_protocol(rows)
    else:
        body = pivoted(rows, match["keys"].split()) if match["keys"] else listed(rows)
    shared = collections.defaultdict(dict)
    for row in rows:
        alike = rows if match["keys"] in ("seed", "domain") else [row]
        seeds = max(len(other.results) for other in alike)
        shared[conditions(row, match["keys"], seeds)][row.results[0].folder.name] = None
    notes = [f"{', '.join(names)}: " * (len(shared) > 1) + text for text, names in shared.items()]
    return f"{match['start']}\n{body}\n{' '.join(notes)}\n<!-- end -->"


def current_page():
    marked = r"(?P<start><!-- results (?P<study>\S+)(?: by (?P<keys>[\w. ]+))? -->).*?<!-- end -->"
    return re.sub(marked, table, PAGE.read_text("utf-8"), flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
    introduction = KEYS.read_text("utf-8").partition("| Key |")[0]
    KEYS.write_text(f"{introduction}{keys.reference()}\n", "utf-8")
    for study, names in FIGURES.items() if "--figures" in sys.argv else ():
        with tempfile.TemporaryDirectory() as scratch:
            report([RESULTS / study], scratch)
            for name in names:
                shutil.copy(Path(scratch, name), PAGE.parent / "figures" / name)
