"""Config keys in words, from their declarations."""

import math

from ml_collections import ConfigDict

from lapid_jax import schema, text
from lapid_jax.config import declarations
from lapid_jax.problems import PROBLEMS
from lapid_jax.settings import Declared


def _shown(value: object) -> str:
    """As a flag would give it."""
    if isinstance(value, tuple):
        return ",".join(map(_shown, value))
    return str(value).lower() if isinstance(value, bool) else text.printable(str(value))


def _meaning(entry: Declared) -> str:
    setting = entry.setting
    if setting.choices:
        return f"{setting.help}: {', '.join(map(str, setting.choices))}"
    return setting.help + (f" ({setting.low:,} to {setting.high:,})" if setting.high < math.inf else "")


def listing(config: ConfigDict) -> str:
    """A line for each key of a run, with its value and its meaning."""
    keys = sorted(declarations(config).items())
    return "\n".join(f"{f'{key}={_shown(config[key])}':40}  # {_meaning(entry)}" for key, entry in keys)


def reference() -> str:
    """A Markdown table of every key, with a row for each meaning or default that it has."""
    rows: dict[tuple[str, str, str, str], dict[str, None]] = {}
    for owner, key, entry in schema.catalogue():
        default = f"`{_shown(entry.default)}`" if _shown(entry.default) else ""
        cells = f"`{key}`", default, text.markdown(_meaning(entry)), entry.setting.change.value
        rows.setdefault(cells, {})[owner] = None
    lines = ["| Key | Default | Meaning | May change | For |", "|---|---|---|---|---|"]
    for cells, owners in sorted(rows.items()):
        lines.append(
            f"| {' | '.join(cells)} | {'all' if owners.keys() == PROBLEMS.keys() else ', '.join(owners)} |"
        )
    return "\n".join(lines)
