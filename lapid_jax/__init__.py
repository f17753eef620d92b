"""Few-shot learning with learned inner-loop optimizers, in functional JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lapid_jax import adjoints, control, estimators, rules
    from lapid_jax.controller import PidState, pid, scale_by_pid
    from lapid_jax.inner_loop import InnerStep, adapt
    from lapid_jax.parts import trainable
    from lapid_jax.rule_files import load_rule, save_rule

__version__ = "0.4.0"
__all__ = [
    "InnerStep",
    "PidState",
    "adapt",
    "adjoints",
    "control",
    "estimators",
    "load_rule",
    "pid",
    "rules",
    "save_rule",
    "scale_by_pid",
    "trainable",
]

_HOMES = {
    "PidState": "controller",
    "pid": "controller",
    "scale_by_pid": "controller",
    "InnerStep": "inner_loop",
    "adapt": "inner_loop",
    "trainable": "parts",
    "load_rule": "rule_files",
    "save_rule": "rule_files",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `lapid --help` does not wait for JAX.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
