"""Builds, changes and checks configs. Keys are dotted names such as `train.steps`."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from lapid_jax.config_file import code_digest, run_config_file
from lapid_jax.configs import defaults
from lapid_jax.configs.presets import PRESETS
from lapid_jax.errors import UserError, choose, unknown

NAMED = {
    path.stem: path
    for path in Path(defaults.__file__).parent.glob("*.py")
    if path.stem not in ("__init__", "defaults", "presets", "tables")
}

_CHOICES = {
    "protocol": ("standard", "released"),
    "precision": ("float32", "tensorfloat32", "bfloat16"),
    "data.channels": (1, 3),
    "data.placement": ("auto", "device", "stream"),
    "model.norm": ("support", "batch", "frozen"),
    "model.activation": ("leaky_relu", "gelu"),
    "model.convolution": ("auto", "matmul", "lax"),
    "rule.remat": ("auto", "always", "never"),
    "eval.split": ("val", "test"),
}
_EXTRA = "extra."
_SIGNED = ("data.mean", "rule.kp", "rule.ki", "rule.kd", _EXTRA)
_RANGES: dict[str, tuple[float, float]] = {
    "data.image_size": (1, 1024),
    "data.std": (1e-6, math.inf),
    "episode.ways": (2, 1000),
    "episode.shots": (1, 1000),
    "episode.queries": (1, 1000),
    "rule.steps": (0, 10_000),
    "rule.rank": (1, 1000),
    "model.hidden": (1, 100_000),
    "rule.decay": (0, 1),
    "rule.learning_rate": (1e-12, math.inf),
    "eval.episodes": (2, 10**7),
    "eval.val_episodes": (1, 10**7),
    "eval.models": (0, 100),
    "eval.views": (1, 9),
    "data.warp": (0, 1),
    "train.ways": (0, 1000),
    "train.meta_batch": (1, 100_000),
} | dict.fromkeys(
    ["train.batch_size", "train.log_every", "train.validate_every", "train.checkpoint_every"], (1, 2**31 - 1)
)


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """A nested config by dotted keys."""

    def items() -> Iterator[tuple[str, Any]]:
        for key, value in config.items():
            if isinstance(value, Mapping | ConfigDict):
                yield from flatten(value, f"{prefix}{key}.").items()
            else:
                yield f"{prefix}{key}", value

    return dict(items())


_DEFAULTS = flatten(defaults.get_config())


def _parse(key: str, value: Any, like: Any) -> Any:
    """`value`, which may be command-line text, as the type of `like`."""
    if isinstance(like, tuple):
        if isinstance(value, str):
            value = [item.strip(" '\"") for item in value.strip("()[] ").split(",") if item.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_parse(key, item, like[0] if like else 0.0) for item in items)
    try:
        if isinstance(like, bool):
            return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
        if isinstance(like, str):
            return str(value)
        number = float(value)
        low, high = _RANGES.get(key, (-math.inf if key.startswith(_SIGNED) else 0, math.inf))
        if isinstance(like, int):
            high = min(high, 2**31 - 1)
        if not math.isfinite(number) or type(like)(number) != number:
            raise ValueError(value)
    except (KeyError, TypeError, ValueError):
        kind = {bool: "true or false", int: "a whole number", float: "a finite number"}[type(like)]
        raise UserError(f"{key} must be {kind}, got {value!r}") from None
    if not low <= number <= high:
        raise UserError(
            f"{key} must be {f'at least {low}' if number < low else f'at most {high}'}, got {value}"
        )
    return type(like)(number)


def _extra_like(key: str, value: Any) -> Any:
    """A config's own key takes its type from its value."""
    for section in ("rule", "model", "data"):
        if (usual := f"{section}.{key.removeprefix(_EXTRA)}") in _DEFAULTS:
            raise UserError(f"{key} would clash with {usual}; set that, or choose another name")
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if "." in key.removeprefix(_EXTRA) or not all(type(item) in (bool, int, float, str) for item in items):
        raise UserError(f"{key} must be a number, a string, true or false, or a list of one of those")
    if not isinstance(value, list | tuple):
        return value
    return (0.0,) if float in map(type, items) else items


def override(config: Mapping[str, Any] | ConfigDict, changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """The defaults, then `config`, then `changes`, with every key and value checked.

    `config` may bring keys of its own under `extra`.
    """
    result, given = defaults.get_config(), flatten(config)
    known = _DEFAULTS | {
        key: _extra_like(key, value) for key, value in given.items() if key.startswith(_EXTRA)
    }
    for key, value in (given | flatten(changes or {})).items():
        if key not in known:
            raise unknown("config key", key, known)
        parsed = _parse(key, value, known[key])
        if key in _CHOICES and parsed not in _CHOICES[key]:
            raise unknown(key, str(parsed), map(str, _CHOICES[key]))
        section, _, name = key.rpartition(".")
        (result[section] if section else result)[name] = parsed
    return result.lock()


def is_built_in(function: Callable[..., Any]) -> bool:
    """Whether a table's entry is this package's, with or without some arguments bound."""
    return getattr(function, "func", function).__module__.startswith(f"{__package__}.")


def call_with(
    function: Callable[..., Any], settings: Mapping[str, Any] | ConfigDict, extra: ConfigDict
) -> Any:
    """Calls `function` with those settings that its signature names. Only a user's own function gets `extra`."""
    offered = dict(settings.items()) | dict([] if is_built_in(function) else extra.items())
    named = inspect.signature(function).parameters
    return function(**{key: value for key, value in offered.items() if key in named})


def preset_changes(presets: Iterable[str]) -> dict[str, Any]:
    """What those presets set, in order."""
    return {key: value for name in presets for key, value in choose("preset", name, PRESETS).items()}


def _settings(path: Path, presets_given: bool) -> dict[str, Any]:
    """What a file sets, over its `base`, and with its own `preset` unless the user names any."""
    given = run_config_file(path)
    if not isinstance(given, Mapping | ConfigDict):
        raise UserError(f"get_config() in {path} must return a dict or a ConfigDict")
    settings = flatten(given)
    if "base" in settings:
        settings = _settings(choose("base config", settings.pop("base"), NAMED), presets_given) | settings
    usual = settings.pop("preset", None)
    return settings | preset_changes([] if presets_given or not usual else [usual])


def load_config(
    name: str = "glyphs", changes: Mapping[str, Any] | None = None, presets: Iterable[str] = ()
) -> ConfigDict:
    """A named config or a Python file with `get_config()`, then `presets`, then `changes`.

    Args:
        name: Such as `"omniglot"` or `"mine.py"`. A file's key `base` may name the config that it changes.
        changes: Values by dotted key.
        presets: Names from `configs/presets.py`, applied in order. They replace a config's own `preset`.

    Returns:
        A locked `ConfigDict` with every key.

    Examples:
        >>> load_config("omniglot", {"episode.ways": 20}, presets=["maml"]).rule.name
        'sgd'
    """
    path = Path(name) if name.endswith(".py") else choose("config", name, NAMED)
    presets = list(presets)
    settings = _settings(path, bool(presets)) | {"code": code_digest(path)}
    return override(settings, preset_changes(presets) | flatten(changes or {}))
