"""Resolves layers of settings into one checked config. Keys are dotted names such as `train.steps`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from lapid_jax import schema
from lapid_jax.config_file import code_digest, run_config_file
from lapid_jax.configs import NAMED
from lapid_jax.errors import UnknownName, UserError, choose, some, unknown
from lapid_jax.presets import PRESETS, PROTOCOLS
from lapid_jax.settings import EXTRA, Values

log = logging.getLogger(__name__)


class _Layer(NamedTuple):
    """Values that are laid over earlier ones."""

    values: Values
    strict: bool = True
    """Whether a key is refused if neither this layer's choices nor the final ones use it."""
    preset: str = ""


def flatten(config: Values | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """A nested config by dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = tuple(value) if isinstance(value, list) else value
    return flat


def _nested(values: Values) -> ConfigDict:
    tree: dict[str, Any] = {"extra": {}}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return ConfigDict(tree, type_safe=False).lock()  # `override` checks what is assigned to it.


def _layer_of(config: Values | ConfigDict) -> _Layer:
    """A config that was resolved before may hold the keys of a rule or backbone that has since been assigned away."""
    return _Layer(flatten(config), strict="code" not in config)


def _unused(key: str, known: Iterable[str]) -> UserError:
    owners = dict.fromkeys(owner for owner, other, _ in schema.catalogue() if other == key)
    if owners:
        return UserError(f"nothing in this run uses {key}; it is for {some(owners)}, where they need it")
    if key in known:
        return UserError(f"no rule, backbone or source of this run has an argument for {key}")
    return unknown("config key", key, known)


def _resolve(layers: Sequence[_Layer], changes: Values | None) -> ConfigDict:
    """The last value of each key that the run uses. Only `layers` may bring new keys under `extra`."""
    extra: schema.Schema = {}
    for layer in reversed(layers):
        extra |= {key: schema.extra_key(key, x) for key, x in layer.values.items() if key.startswith(EXTRA)}
    given: dict[str, Any] = {}
    keys, strays = schema.schema(given, extra), []
    for layer in [*layers, _Layer(flatten(changes or {}))]:
        for key in [key for key in given if key in keys and keys[key].setting.own]:
            chooser = f"{key.partition('.')[0]}.name"
            chosen = given.get(chooser, keys[chooser].default)
            if layer.values.get(chooser, chosen) != chosen:
                del given[key]
        given |= layer.values
        keys = schema.schema(given, extra)
        strays.append((layer, [key for key in layer.values if key not in keys]))
    values = {
        key: entry.parse(key, given.get(key, 0 if entry.setting.own else entry.default))
        for key, entry in keys.items()
    }
    for layer, unused in strays:
        is_flags = layer is strays[-1][0]
        _check_unused(
            layer, [key for key in unused if key not in keys], {} if is_flags else extra, keys | extra
        )
    return _nested(values)


def _check_unused(layer: _Layer, unused: list[str], extra: schema.Schema, known: schema.Schema) -> None:
    if not unused:
        return
    if layer.preset and len(unused) == len(layer.values):
        raise UserError(f"nothing in this run uses the preset {layer.preset}, which sets {some(unused)}")
    if layer.preset:
        log.warning("this run does not use %s of the preset %s", some(unused), layer.preset)
    # A file may hold keys for a piece of its own that a flag will choose.
    allowed = schema.readable_extra(extra)
    if not layer.strict:
        allowed |= {key for _, key, _ in schema.catalogue()} | extra.keys()
    if refused := [key for key in unused if key not in allowed]:
        raise _unused(refused[0], known)


def _preset_layers(names: Iterable[str]) -> list[_Layer]:
    return [_Layer(choose("preset", name, PRESETS), strict=False, preset=name) for name in names]


def _file_layers(path: Path, replaced: bool) -> list[_Layer]:
    """Those of its base, then its fallback, its preset unless a named method has `replaced` it, and its keys."""
    given = run_config_file(path)
    if not isinstance(given, Mapping | ConfigDict):
        raise UserError(f"get_config() in {path} must return a dict or a ConfigDict")
    own, strict, _ = _layer_of(given)
    values = dict(own)
    base, preset = values.pop("base", None), values.pop("preset", None)
    fallback = {key.partition(".")[2]: values.pop(key) for key in own if key.startswith("fallback.")}
    replaces = bool(preset) and preset not in PROTOCOLS
    below = _file_layers(choose("base config", base, NAMED), replaced or replaces) if base else []
    presets = [preset] if preset and not (replaced and replaces) else []
    return [*below, _Layer(fallback, strict=False), *_preset_layers(presets), _Layer(values, strict)]


def load_config(
    name: str = "glyphs", changes: Values | None = None, presets: Iterable[str] = ()
) -> ConfigDict:
    """The defaults, then a config's preset, its own keys, `presets`, and `changes`.

    Args:
        name: Such as `"omniglot"`, or a Python file with `get_config()`.
        changes: Values by dotted key.
        presets: Names, applied in order. Any but a protocol's replaces the config's own preset.

    Returns:
        A locked `ConfigDict` with every key that the run uses.

    Examples:
        >>> load_config("omniglot", {"episode.ways": 20}, presets=["maml"]).rule.name
        'sgd'
    """
    path, named = Path(name) if name.endswith(".py") else choose("config", name, NAMED), list(presets)
    layers = _file_layers(path, replaced=any(preset not in PROTOCOLS for preset in named))
    return _resolve([*layers, _Layer({"code": code_digest(path)}), *_preset_layers(named)], changes)


def override(
    config: Values | ConfigDict, changes: Values | None = None, presets: Iterable[str] = ()
) -> ConfigDict:
    """The defaults, then `config`, `presets` and `changes`, with every key and value checked."""
    return _resolve([_layer_of(config), *_preset_layers(presets)], changes)


def restored(values: Values) -> ConfigDict:
    """A stored config. If it names pieces of a user's own that are not loaded, it is left as it was stored."""
    stored = _nested(values)
    try:
        return override(stored)
    except UnknownName:
        return stored


def declarations(config: ConfigDict) -> schema.Schema:
    """What each key of a resolved config means."""
    values = flatten(config)
    extra = {key: schema.extra_key(key, value) for key, value in values.items() if key.startswith(EXTRA)}
    return schema.schema(values, extra)


def differences(old: ConfigDict, new: ConfigDict) -> dict[str, tuple[Any, Any]]:
    """The keys that would change a result, with both values. None is for a key that one does not have."""
    before, after, free = flatten(old), flatten(new), schema.free_keys()
    pairs = {key: (before.get(key), after.get(key)) for key in before | after if key not in free}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
