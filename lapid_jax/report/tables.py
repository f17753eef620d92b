"""The comparison table, as Markdown, LaTeX and CSV."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from lapid_jax import text
from lapid_jax.errors import some
from lapid_jax.papers import PUBLISHED, QUOTED_ONLY
from lapid_jax.report.paired import Difference, paired
from lapid_jax.report.rows import Row
from lapid_jax.report.summary import caveats, format_score, protocol_label

Lines = list[dict[str, str]]
NOTE = (
    "Accuracy is in percent. A score is the mean over seeds, ± the mean 95% interval over episodes. "
    "A paired difference is the row's score less the other's on the same episodes, ± its 95% interval. "
    "A published figure, if there is one, is the one printed in the LA-PID paper, "
    "whatever settings and protocol the row used."
)


def _paired_cells(comparison: tuple[Row, Difference] | None) -> tuple[str, str]:
    if comparison is None:
        return "", ""
    reference, (mean, interval, over_seeds) = comparison
    over = "episodes and seeds" if over_seeds else "episodes"
    name = f"{reference.method} ({reference.results[0].folder.name}), over {over}"
    # A spreadsheet would take a hyphen in front for a formula.
    return ("−" if mean < 0 else "") + format_score(reference.first["metric"], abs(mean), interval), name


def _line(row: Row, comparison: tuple[Row, Difference] | None) -> dict[str, str]:
    metric = row.first["metric"]
    scores, (gap, reference) = row.values(metric), _paired_cells(comparison)
    return {
        "Task": row.task,
        "Backbone": row.first["backbone"],
        "Method": row.method,
        "Head": row.results[0].settings["model.head"] if "ways" in row.first["protocol"] else "",
        "Inner steps": str(row.results[0].settings["rule.steps"]),
        "Metric": metric,
        "Score": format_score(metric, scores.mean()),
        "±95%": format_score(metric, row.values("ci95").mean()),
        "Published": format_score(metric, row.published) if row.published else "",
        "Unlike the paper": ", ".join(row.departures),
        "Paired difference": gap,
        "Paired with": reference,
        "Caveats": "; ".join(
            dict.fromkeys(note for result in row.results for note in caveats(result.content))
        ),
        "Trained steps": str(row.first["trained_steps"]),
        "Episodes": str(row.first["episodes"]),
        "Seeds": str(len(scores)),
        "SD over seeds": format_score(metric, scores.std(ddof=1)) if len(scores) > 1 else "",
        "Protocol": protocol_label(row.first["protocol"]),
        "Parameters": str(row.first["parameters"]),
        "Peak MB": f"{row.values('peak_memory_mb').max():.0f}",
        "Settings": ", ".join(f"{key}={value}" for key, value in row.details.items()),
        "Runs": some(result.folder.name for result in row.results),
    }


def table_lines(rows: Sequence[Row], against: Path | None = None) -> Lines:
    """A line a row, and one for each figure that the paper only quotes for the same tasks."""
    lines = list(map(_line, rows, paired(rows, against)))
    tasks = {row.cell._replace(method=QUOTED_ONLY): row.task for row in rows if row.published}
    for cell, task in tasks.items():
        if cell in PUBLISHED:
            quoted = {"Task": task, "Backbone": cell.model, "Method": "L2TT (quoted)"}
            lines.append(dict.fromkeys(lines[0], "") | quoted | {"Published": f"{PUBLISHED[cell]:.2f}"})
    return sorted(lines, key=lambda line: (line["Task"], line["Backbone"].partition(" (")[0]))


def _cells(lines: Lines) -> list[list[str]]:
    """The header and the lines, less columns that are empty throughout."""
    columns = [column for column in lines[0] if any(line[column] for line in lines)]
    return [columns, *([line[column] for column in columns] for line in lines)]


def as_markdown(lines: Lines) -> str:
    """Padded, so that it also reads well in a terminal."""
    cells = [list(map(text.markdown, line)) for line in _cells(lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    body = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)
    return f"{body}\n\n{NOTE}\n"


def as_latex(lines: Lines) -> str:
    """A `tabular` that needs no package. To fit a page, what all rows share goes in a note below it."""
    lines = [{name: line[name] for name in line if name != "Runs"} for line in lines]
    measured = [line for line in lines if line["Score"]]
    kept = ("Method", "Score", "±95%", "Published")
    shared = [name for name in lines[0] if name not in kept and len({line[name] for line in measured}) == 1]
    cells = _cells([{name: line[name] for name in line if name not in shared} for line in lines])
    header, *body = (" & ".join(map(text.latex, line)) + r" \\" for line in cells)
    facts = [f"{name}: {measured[0][name]}. " for name in shared if measured[0][name]]
    note = text.latex("".join(facts) + NOTE)
    parts = [rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*parts, r"\end{tabular}", "", rf"{{\footnotesize {note}\par}}", ""])


def as_csv(lines: Lines) -> str:
    """Every column, whether or not it is empty."""
    output = io.StringIO()
    writer = csv.DictWriter(output, list(lines[0]))
    writer.writeheader()
    writer.writerows({column: text.spreadsheet(value) for column, value in line.items()} for line in lines)
    return output.getvalue()
