"""Tables and figures, from run folders alone."""

import logging
from collections.abc import Sequence
from pathlib import Path

from lapid_jax.errors import UserError
from lapid_jax.files import local, write_whole
from lapid_jax.report import tables
from lapid_jax.report.rows import collect

_MARK = ".lapid-report"
_FIGURES = (
    "accuracy",
    "inner_steps",
    "training",
    "tsne",
    "noise",
    "spectra",
    "fits",
    "trajectories",
    "gains-*",
)

log = logging.getLogger(__name__)


def report(
    runs: Sequence[str | Path], output: str | Path | None = None, against: str | Path | None = None
) -> str:
    """Writes `table.md`, `table.tex`, `table.csv` and the figures, and returns the Markdown.

    Args:
        runs: Run folders, folders that hold some, or single results files.
        output: Where to write. By default, `report` inside the first of `runs`.
        against: The run that the others are compared with, episode by episode. By default, the first.
    """
    from lapid_jax.report.figures import draw_figures  # matplotlib is slow to import.

    paths = [local(run) for run in runs]
    rows = collect(paths)
    lines = tables.table_lines(rows, Path(against) if against else None)
    folder = Path(output) if output else (paths[0] if paths[0].is_dir() else paths[0].parent) / "report"
    earlier = [
        path for name in ("table.*", *(f"{figure}.png" for figure in _FIGURES)) for path in folder.glob(name)
    ]
    if earlier and not (folder / _MARK).exists():
        raise UserError(f"{earlier[0]} is not from `lapid report`; choose another --output")
    write_whole(folder / _MARK, "")
    for stale in folder.glob("gains-*.png"):
        stale.unlink()
    for suffix, render in (("md", tables.as_markdown), ("tex", tables.as_latex), ("csv", tables.as_csv)):
        write_whole(folder / f"table.{suffix}", render(lines))
    draw_figures(rows, folder)
    log.info("wrote tables and figures to %s", folder)
    return tables.as_markdown(lines)
