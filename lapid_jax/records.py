"""The plain data that a run keeps. These are dicts, as JSON stores them."""

from typing import Any, NotRequired, TypedDict


class Choice(TypedDict):
    """A checkpoint that was among the best on validation."""

    step: int
    score: float | None


class History(TypedDict):
    """Where weights come from."""

    seen: dict[str, list[str]]
    """The classes that they were trained on (`"train"`) and chosen on (`"val"`)."""
    pretrained: str
    pretrained_revision: str
    started_afresh: list[str]
    """The parts of `model.init_from` that did not fit."""


class Record(History):
    """What a checkpoint holds beside its arrays."""

    step: int
    skipped_steps: int | None
    """None where the release that trained it kept no count."""
    elapsed_seconds: float
    peak_memory_mb: int
    best: list[Choice]
    data_digest: str
    versions: dict[str, str]
    config: dict[str, Any] | None
    """As it was trained, which tells whether `config.json` has been edited since."""
    computed: NotRequired[dict[str, str | int]]
    """How the last training took its steps, whatever `auto` chose."""


class Results(TypedDict):
    """The content of `results.json`. The score stands under the name of its `metric`, as each reference does."""

    metric: str
    ci95: float | None
    episodes: int
    diverged: NotRequired[int]
    per_step: list[float | None]
    episode_scores: list[float | None] | None
    method: str
    backbone: str
    protocol: dict[str, Any]
    trained_steps: int
    skipped_steps: int | None
    started_afresh: list[str]
    chosen: list[Choice]
    train_seconds: float
    peak_memory_mb: int
    parameters: int
    hardware: str
    computed: NotRequired[dict[str, str | int]]
    versions: dict[str, dict[str, str]]
    """Of the packages, under `"trained"` and `"scored"`."""
    config: dict[str, Any]
