"""The paper's figures, drawn for any runs."""

import collections
import itertools
import logging
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator

from lapid_jax import run_folder
from lapid_jax.errors import UserError
from lapid_jax.learners.inspection import spread
from lapid_jax.report.drawing import panels
from lapid_jax.report.rows import Row
from lapid_jax.report.summary import protocol_label
from lapid_jax.text import printable
from lapid_jax.weights import Arrays

log = logging.getLogger(__name__)


def _label(row: Row, apart_from: str = "") -> str:
    steps = row.results[0].settings["rule.steps"]
    notes = [f"{steps} steps"] if steps != row.results[0].trained["rule.steps"] else []
    notes += [
        f"{key}={value}"
        for key, value in row.details.items()
        if not (apart_from and key.endswith(apart_from))
    ]
    return textwrap.fill(printable(row.method + (f" ({', '.join(notes)})" if notes else "")), 40)


def _title(row: Row) -> str:
    protocol = textwrap.fill(printable(protocol_label(row.first["protocol"])), 55)
    return f"{row.task}, {row.cell.model}\n{protocol}"


def _scale(row: Row) -> tuple[str, float, str]:
    """The metric, the factor to show it by, and an axis label."""
    metric = row.first["metric"]
    return (metric, 100, "accuracy (%)") if metric == "accuracy" else (metric, 1, metric)


def _by_task(path: Path, rows: Sequence[Row], draw: Callable[[Axes, list[Row]], None]) -> None:
    """A panel for each task, backbone and protocol: only those scores can be compared."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[_title(row)].append(row)
    label_lines = max(
        len(group) * max(_label(row).count("\n") + 1 for row in group) for group in groups.values()
    )
    height = min(max(3.6, 1.2 + 0.2 * label_lines), 40)
    with panels(path, len(groups), 2 if len(groups) <= 4 else 4, (5.5, height)) as axes:
        for axis, (title, group) in zip(axes, sorted(groups.items()), strict=True):
            axis.set_title(title)
            draw(axis, group)


def _finish(axis: Axes, metric: str) -> None:
    axis.legend()
    if metric == "mse":
        axis.set_yscale("log")
        # The usual labels are mathematics, which these figures do not parse.
        axis.yaxis.set_major_formatter("{x:g}")
        axis.yaxis.set_minor_formatter(LogFormatter())


def _bars(axis: Axes, rows: list[Row]) -> None:
    metric, factor, unit = _scale(rows[0])
    scores, intervals = ([factor * row.values(key).mean() for row in rows] for key in (metric, "ci95"))
    bars = axis.barh(
        range(len(rows)), scores, 0.6, xerr=intervals, color="#9ecae1", tick_label=list(map(_label, rows))
    )
    axis.bar_label(bars, fmt="%.3g", label_type="center")
    if published := [(100 * row.published, index) for index, row in enumerate(rows) if row.published]:
        axis.plot(
            *zip(*published, strict=True),
            "D",
            color="C3",
            label="published, with other settings" if any(row.departures for row in rows) else "published",
        )
        axis.legend(loc="lower right", frameon=True)
    axis.set(xlim=(0, 100) if metric == "accuracy" else None, ylim=(len(rows), -1), xlabel=unit)


def _curves(axis: Axes, rows: list[Row]) -> None:
    metric, factor, unit = _scale(rows[0])
    for index, row in enumerate(rows):
        logs = [run_folder.read_metrics(result.folder) for result in row.results]
        for key, style in (
            (metric, {"alpha": 0.35}),
            (f"val_{metric}", {"marker": "o", "label": _label(row)}),
        ):
            by_step = collections.defaultdict(list)
            for line in (line for log in logs for line in log if line.get(key) is not None):
                by_step[line["step"]].append(factor * line[key])
            steps = sorted(by_step)
            axis.plot(
                steps, [np.mean(by_step[step]) for step in steps], color=f"C{index}", markersize=3, **style
            )
    axis.set(xlabel="outer step", ylabel=f"validation {unit}; training is pale")
    _finish(axis, metric)


def _inner_steps(axis: Axes, rows: list[Row]) -> None:
    metric, factor, unit = _scale(rows[0])
    for row in rows:
        axis.plot(factor * row.values("per_step").mean(0), marker="o", markersize=3, label=_label(row))
    if max(len(row.first["per_step"]) for row in rows) > 20:
        axis.set_xscale("symlog", linthresh=5)
        ticks = [0, 1, 2, 3, 4, 5, 10, 20, 50, 100]
        axis.set_xticks(ticks, list(map(str, ticks)))
    else:
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.set(xlabel="inner step", ylabel=unit)
    _finish(axis, metric)


def _noise(axis: Axes, rows: list[Row]) -> None:
    """A line for each trained model, through its evaluations at each level of noise."""
    metric, factor, unit = _scale(rows[0])
    lines = collections.defaultdict(list)
    for row in rows:
        point = (factor * row.values(key).mean() for key in (metric, "ci95"))
        settings, trained = (s["rule.noise"] for s in (row.results[0].settings, row.results[0].trained))
        label = _label(row, apart_from="rule.noise") + (f", trained at {trained:g}" if trained else "")
        lines[label].append((settings, *point))
    for label, points in lines.items():
        noise, scores, intervals = zip(*sorted(points), strict=True)
        axis.errorbar(noise, scores, intervals, marker="o", markersize=3, capsize=2, label=label)
    levels = sorted({row.results[0].settings["rule.noise"] for row in rows})
    axis.set_xscale("symlog", linthresh=min(filter(None, levels), default=1), linscale=0.5)
    axis.set_xticks(levels, [f"{level:g}" for level in levels])
    axis.set(xlabel="standard deviation of the noise on inner gradients (log scale)", ylabel=unit)
    _finish(axis, metric)


def _spectra(path: Path, runs: list[tuple[Row, list[run_folder.LogLine]]]) -> None:
    """A row of panels for each run."""
    views = list(itertools.product(("average", "task"), ("mean", "variance")))
    with panels(path, len(views) * len(runs), len(views), (3.3, 2.9)) as axes:
        for axis, ((row, log), (pooling, moment)) in zip(axes, itertools.product(runs, views), strict=True):
            for kind in ("gradient", "update"):
                values = [line[f"spectrum/{pooling}/{kind}/{moment}"] for line in log]
                axis.plot([line["step"] for line in log], values, marker="o", markersize=3, label=kind)
            of = "averaged over tasks" if pooling == "average" else "of each task"
            axis.set(
                title=f"{_label(row)}\nmatrices {of}", xlabel="outer step", ylabel=f"spectrum's {moment}"
            )
        axes[0].legend()


def _tsne(path: Path, runs: list[tuple[Row, Arrays]]) -> None:
    from sklearn.manifold import TSNE  # Slow to import, and only this needs it.

    with panels(path, len(runs), 4, (4, 4)) as axes:
        axes[0].figure.suptitle("One task's adapted queries")
        for axis, (row, arrays) in zip(axes, runs, strict=True):
            features = arrays["features"]
            embedding = TSNE(perplexity=min(30, len(features) / 4), init="random", random_state=0)
            points = embedding.fit_transform(features)
            axis.scatter(
                *points.T, c=arrays["labels"], cmap="tab10" if row.cell.ways <= 10 else "tab20", s=12
            )
            axis.set(title=f"{_label(row)}\n{_title(row)}", xticks=[], yticks=[])


def _gains(path: Path, row: Row, arrays: Arrays) -> None:
    gains, layers = arrays["gains"], [name.removeprefix("backbone/") for name in arrays["layers"]]
    views = {"mean": gains.mean(0), "spread between tasks, %": 100 * spread(gains)}
    cells = [(view, term) for view in views for term in range(3)]
    with panels(path, len(cells), 3, (3.8, 1.6 + 0.2 * len(layers))) as axes:
        axes[0].figure.suptitle(f"{_label(row)}: gains over {len(gains)} tasks; {_title(row)}")
        for (view, term), axis in zip(cells, axes, strict=True):
            values = views[view][:, term]
            image = axis.imshow(values.T, aspect="auto", vmin=0, vmax=values.max() or 1)
            axis.set(title=f"K_{'PID'[term]}: {view}", xlabel="inner step")
            axis.set_yticks(range(len(layers)), layers if term == 0 else [""] * len(layers))
            axis.xaxis.set_major_locator(MaxNLocator(integer=True))
            axis.figure.colorbar(image)


def _fit(axis: Axes, task: Arrays) -> None:
    """Along the first input and output."""
    x, y, fits = task["inputs"][:, 0], task["targets"][:, 0], task["fits"][..., 0]
    shots = len(x) - fits.shape[1]
    order = np.argsort(x[shots:])
    for step, fit in enumerate(fits):
        name = f"step {step}" if step in (0, 1, len(fits) - 1) else None
        axis.plot(
            x[shots:][order],
            fit[order],
            color=colormaps["Blues"](0.3 + 0.7 * (step + 1) / len(fits)),
            label=name,
        )
    axis.plot(x[shots:][order], y[shots:][order], "--", color="C3", label="truth")
    axis.plot(x[:shots], y[:shots], "k^", label="support")


def _trajectories(axis: Axes, task: Arrays) -> None:
    """In the first and last coordinates of the observation."""
    for name, colour in (("before", "0.75"), ("after", "C0")):
        lines = axis.plot(task[name][..., 0], task[name][..., -1], color=colour, linewidth=0.7)
        lines[0].set_label(f"{name} adaptation")
    axis.set_aspect("equal", "datalim")


def draw_figures(rows: Sequence[Row], output: Path) -> None:
    """Writes every figure that these runs have the data for."""
    _by_task(output / "accuracy.png", rows, _bars)
    _by_task(output / "inner_steps.png", rows, _inner_steps)
    if noisy := {_title(row) for row in rows if row.results[0].settings["rule.noise"]}:
        _by_task(output / "noise.png", [row for row in rows if _title(row) in noisy], _noise)
    # Curves and inspections belong to a training, not to each evaluation of it.
    own: dict[Path, Row] = {}
    for row in sorted(rows, key=lambda row: row.results[0].settings != row.results[0].trained):
        own.setdefault(row.results[0].folder, row)
    _by_task(output / "training.png", list(own.values()), _curves)
    watched = [
        (row, [line for line in run_folder.read_metrics(f) if "spectrum/task/update/mean" in line])
        for f, row in own.items()
    ]
    if watched := [(row, lines) for row, lines in watched if lines]:
        _spectra(output / "spectra.png", watched)
    inspected = []
    for folder, row in own.items():
        try:
            inspected.append((row, run_folder.read_inspection(folder)))
        except UserError as error:
            log.warning("%s, so its figures are left out; `lapid train` makes it again", error)
    embedded = [
        (row, arrays) for row, arrays in inspected if np.isfinite(arrays.get("features", np.nan)).all()
    ]
    if embedded:
        _tsne(output / "tsne.png", embedded)
    for name, key, draw in (("fits", "fits", _fit), ("trajectories", "after", _trajectories)):
        if runs := [(row, arrays) for row, arrays in inspected if key in arrays]:
            with panels(output / f"{name}.png", 3 * len(runs), 3, (4, 3.2)) as axes:
                for axis, ((row, arrays), task) in zip(axes, itertools.product(runs, range(3)), strict=True):
                    draw(axis, {part: values[task] for part, values in arrays.items()})
                    axis.set_title(f"{_label(row)}, {row.cell.data}, task {task + 1}")
                axes[0].legend()
    for number, (row, arrays) in enumerate((pair for pair in inspected if "gains" in pair[1]), 1):
        _gains(output / f"gains-{number}.png", row, arrays)
