"""The cells of the LA-PID paper's tables with the figure that it prints in each, and of ModGrad's supplement."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from lapid_jax.settings import Values


class Cell(NamedTuple):
    """One score: `method` is a preset, trained on `data` with the `paper` preset."""

    data: str
    model: str
    method: str
    shots: int
    ways: int = 5
    tested_on: str = ""
    steps: int = 5
    """Inner steps in the evaluation."""

    @property
    def training(self) -> tuple[list[str], Values]:
        """The presets and the changes that give the LA-PID paper's training, over the config of `data`."""
        changes = {"model.name": self.model, "episode.ways": self.ways, "episode.shots": self.shots}
        changes["train.meta_batch"] = 4 if self.shots == 1 else 2
        if self.model == "resnet18":  # As in the study that Table 6 takes these rows from.
            changes["data.image_size"] = 224
        return ["paper", "maml" if self.method == "finetune" else self.method], changes

    @property
    def scoring(self) -> tuple[list[str], Values]:
        """Those of its evaluation, where the cell is not the run's own score."""
        steps = {"rule.steps": self.steps} if self.steps != 5 else {}
        other = {"data.name": self.tested_on} if self.tested_on else {}
        return ["finetune"] if self.method == "finetune" else [], {**steps, **other}


QUOTED_ONLY = "l2tt"
"""The paper does not define it, so there is nothing to run."""

_MINI, _TIERED, _FC100, _CIFAR = "mini_imagenet", "tiered_imagenet", "fc100", "cifar_fs"
Table = dict[Cell, float | None]


def _grid(data: Sequence[str], rows: dict[tuple[str, str], Sequence[float | None]], ways: int = 5) -> Table:
    """Each row has a 1-shot and a 5-shot figure for each data set."""
    return {
        Cell(name, model, method, shots, ways): figure
        for (model, method), figures in rows.items()
        for (name, shots), figure in zip(itertools.product(data, (1, 5)), figures, strict=True)
        if figure is not None
    }


_TABLE_1 = _grid(
    (_MINI, _TIERED),
    {
        ("conv4", "random_init"): (24.85, 31.09, 26.55, 33.82),
        ("conv4", "lapid_random_init"): (29.16, 38.43, 30.28, 47.73),
        ("conv4", "maml"): (48.70, 63.11, 49.06, 67.48),
        ("conv4", "lapid"): (57.48, 72.02, 55.11, 71.99),
        ("conv4", "alfa"): (50.58, 69.12, 53.16, 70.54),
        ("conv4", "l2tt"): (47.70, 64.75, None, None),
        ("conv4", "finetune"): (None, 64.87, None, None),
        ("resnet12", "random_init"): (31.23, 41.60, 33.46, 44.54),
        ("resnet12", "lapid_random_init"): (44.32, 51.46, 39.02, 55.05),
        ("resnet12", "maml"): (58.37, 69.76, 58.58, 71.24),
        ("resnet12", "lapid"): (63.29, 79.18, 64.77, 82.59),
        ("resnet12", "alfa"): (59.74, 77.96, 64.62, 82.48),
        ("resnet12", "l2tt"): (60.82, 78.16, None, None),
        ("resnet12", "finetune"): (None, 73.13, None, None),
    },
)
_TABLE_C1 = _grid(
    (_FC100, _CIFAR),
    {
        ("conv4", "random_init"): (27.50, 35.37, 29.74, 39.87),
        ("conv4", "lapid_random_init"): (32.42, 46.58, 38.28, 54.21),
        ("conv4", "maml"): (36.67, 49.38, 56.80, 74.97),
        ("conv4", "lapid"): (46.23, 59.59, 64.23, 78.90),
        ("conv4", "l2tt"): (None, None, 58.50, 76.16),
        ("conv4", "alfa"): (37.99, 53.01, 59.96, 76.79),
        ("resnet12", "random_init"): (32.26, 42.00, 36.86, 49.46),
        ("resnet12", "lapid_random_init"): (34.72, 45.52, 44.79, 57.48),
        ("resnet12", "maml"): (37.92, 52.63, 64.33, 76.38),
        ("resnet12", "lapid"): (47.75, 60.84, 71.44, 85.15),
        ("resnet12", "l2tt"): (None, None, 73.63, 85.76),
        ("resnet12", "alfa"): (42.46, 55.82, 66.79, 83.62),
    },
)
_TABLE_2 = _grid(
    (_MINI,),
    {
        ("conv4", "maml"): (15.21, 18.23),
        ("conv4", "alfa"): (22.03, 35.33),
        ("conv4", "lapid"): (34.04, 43.66),
    },
    ways=20,
)
_TABLE_3 = _grid(
    (_MINI, _TIERED, _FC100, _CIFAR),
    {
        ("conv4", "lapid_no_d"): (50.87, 68.34, 48.05, 68.83, 37.78, 53.36, 58.67, 75.09),
        ("conv4", "lapid_no_i"): (50.58, 68.52, 48.67, 69.04, 38.46, 53.56, 58.50, 74.72),
        ("resnet12", "lapid_no_d"): (58.17, 75.87, 61.75, 79.80, 41.47, 55.40, 68.16, 57.73),
        ("resnet12", "lapid_no_i"): (58.40, 73.96, 59.07, 79.67, 39.64, 55.21, 66.61, 57.72),
    },
) | {cell: figure for cell, figure in (_TABLE_1 | _TABLE_C1).items() if cell.method == "lapid"}
_MAML, _LAPID = (Cell(_MINI, "conv4", method, 5) for method in ("maml", "lapid"))
# The first of the paper's two runs.
_TABLE_4 = {_MAML: _TABLE_1[_MAML]} | {
    _LAPID._replace(steps=steps): figure
    for steps, figure in enumerate((70.21, 70.65, 70.94, 71.19, 72.01, 72.02), 1)
}
_TABLE_5 = {
    _LAPID._replace(method="lapid_weights_only"): 63.79,
    _LAPID._replace(method="lapid_gradients_only"): 64.10,
    _LAPID: _TABLE_1[_LAPID],
}
_TABLE_6: Table = {
    Cell(_MINI, model, method, 5, tested_on="cub"): figure
    for model, figures in {
        "conv4": {"maml": 52.70, "lapid": 59.73, "alfa": 58.35},
        "resnet12": {"maml": 53.83, "lapid": 65.93, "alfa": 61.22},
        "resnet18": {"baseline": 65.57, "baseline++": 62.04, "maml": 51.34},
    }.items()
    for method, figure in figures.items()
}
_TABLE_7 = {
    cell: figure
    for cell, figure in _TABLE_1.items()
    if cell.data == _MINI and cell.method in ("maml", "lapid")
} | _grid((_MINI,), {("conv4", "lapid++"): (55.83, 71.57), ("resnet12", "lapid++"): (62.04, 77.85)})
# The supplement gives settings, and no accuracies.
_SUPPLEMENT: Table = {
    Cell(_MINI, model, "modgrad", shots, steps=1): None
    for model in ("conv4", "resnet34", "wrn28_10")
    for shots in (1, 5)
}

TABLES: dict[str, Table] = {
    "table1": _TABLE_1,
    "table2": _TABLE_2,
    "table3": _TABLE_3,
    "table4": _TABLE_4,
    "table5": _TABLE_5,
    "table6": _TABLE_6,
    "table7": _TABLE_7,
    "tableC1": _TABLE_C1,
    "modgrad": _SUPPLEMENT,
}
PUBLISHED: Table = {cell: figure for table in reversed(TABLES.values()) for cell, figure in table.items()}
"""Every printed figure. Where two tables differ on a cell, the earlier counts."""
