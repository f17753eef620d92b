"""Figures that need no screen, and that draw users' text as text."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from lapid_jax.files import replacing

SIGNATURE = {"Software": "lapid_jax"}
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextlib.contextmanager
def panels(path: Path, count: int, columns: int, size: tuple[float, float]) -> Iterator[list[Any]]:
    """`count` axes of that size in inches, saved as a PNG at the end."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # It is drawn as a box.
        figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        with replacing(path) as draft:
            figure.savefig(draft, format="png", dpi=120, metadata=SIGNATURE)
