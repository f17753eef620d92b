"""The settings that the trainer and the scorer read, whatever the problem."""

from dataclasses import dataclass

from lapid_jax.backend import BACKENDS
from lapid_jax.settings import Change, Group, setting

FREELY, EVALUATION = Change.FREELY, Change.EVALUATION


@dataclass(frozen=True)
class Machine(Group):
    """How the work is computed."""

    precision: str = setting(
        "auto",
        "Of products and convolutions",
        FREELY,
        choices=("auto", "float32", "tensorfloat32", "bfloat16"),
    )
    backend: str = setting("auto", "Whose way of computing to use", FREELY, choices=("auto", *BACKENDS))
    task_slice: int = setting(
        0,
        "Tasks that a device holds at once; 0 lets the back end choose",
        FREELY,
        low=0,
        key="train.task_slice",
    )
    placement: str = setting(
        "auto", "Where the data is kept", FREELY, choices=("auto", "device", "stream"), key="data.placement"
    )


@dataclass(frozen=True)
class Start(Group, section="model"):
    """The weights that a run starts from, and those that it leaves as they are."""

    seed: int = setting(0, "Of the initial weights and the training tasks", low=0, key="seed")
    init_from: str = setting("", "A run folder, an exported file, or pretrained weights")
    fixed: tuple[str, ...] = setting((), "Patterns for the weights that the outer loop leaves alone")
    learn_init: bool = setting(True, "False fixes all but the rule", key="train.learn_init")


@dataclass(frozen=True)
class Schedule(Group, section="train"):
    """How long training takes, and when it pauses."""

    steps: int = setting(2000, "Outer steps", Change.GROW, low=0)
    meta_batch: int = setting(4, "Tasks an outer step", low=1, high=100_000)
    log_every: int = setting(50, "Steps between log lines", FREELY, low=1)
    validate_every: int = setting(500, "Steps between validations", low=1)
    checkpoint_every: int = setting(500, "Steps between checkpoints", FREELY, low=1)
    checkpoint_seconds: float = setting(300.0, "The longest time between checkpoints", FREELY, low=0)


@dataclass(frozen=True)
class Scoring(Group, section="eval"):
    """Which episodes are scored, and by what."""

    episodes: int = setting(600, "Scored at the end", EVALUATION, low=2, high=10**7)
    val_episodes: int = setting(200, "Scored at each validation", EVALUATION, low=1, high=10**7)
    seed: int = setting(0, "Of the episodes, so that all runs meet the same", EVALUATION, low=0)
    split: str = setting("test", "Use val while tuning", EVALUATION, choices=("val", "test"))
    models: int = setting(
        0, "Best checkpoints that vote; 0 lets the protocol choose", EVALUATION, low=0, high=100
    )
    rates: tuple[float, ...] = setting(
        (), "Inner rates to choose among on validation classes", EVALUATION, low=1e-12
    )
