"""The keys of a run: the union of what its problem and its chosen components declare."""

import dataclasses
from collections.abc import Iterator

from lapid_jax.errors import UserError
from lapid_jax.problems import PROBLEMS
from lapid_jax.run_settings import Machine, Schedule, Scoring, Start
from lapid_jax.settings import (
    EXTRA,
    Change,
    Declared,
    Group,
    Setting,
    Table,
    Traits,
    Values,
    plain,
    traits_of,
)

Schema = dict[str, Declared]
_TOP = {
    "problem": Declared("problem", "classification", Setting("What a task is", choices=PROBLEMS)),
    "code": Declared(
        "code", "", Setting("Set on loading: a digest of a config file's code", Change.EVALUATION)
    ),
}


def _union(groups: tuple[type[Group], ...]) -> Schema:
    return {key: entry for group in groups for key, entry in group.settings().items()}


def _problem_keys(name: str) -> tuple[Schema, bool]:
    """Its keys, and whether it declares them. One that does not may read those of any other."""
    common = _TOP | _union((Machine, Start, Schedule, Scoring))
    traits = traits_of(PROBLEMS[name]) if name in PROBLEMS else Traits()
    if traits.uses:
        keys = common | _union(traits.uses)
        return {key: entry for key, entry in keys.items() if key not in traits.ignores}, True
    for other in reversed(PROBLEMS.values()):
        common |= _union(traits_of(other).uses)
    return common, False


def extra_key(key: str, value: object) -> Declared:
    """A config's own key takes its type from its value."""
    default = plain(value)
    if default is None or "." in key.removeprefix(EXTRA):
        raise UserError(f"{key} must be a number, a string, true or false, or a list of one of those")
    return Declared(key.removeprefix(EXTRA), default, Setting("Your own", Change.EVALUATION))


def schema(given: Values, extra: Schema) -> Schema:
    """The keys of the run that `given` chooses. A name that no table holds adds none."""
    keys, closed = _problem_keys(given.get("problem", _TOP["problem"].default))
    chosen = {
        key: (table, name)
        for key, entry in keys.items()
        if isinstance(table := entry.setting.choices, Table)
        and (name := given.get(key, entry.default)) in table
    }
    requested, ignored = (
        set(),
        {key for table, name in chosen.values() for key in traits_of(table[name]).ignores},
    )
    for table, name in [choice for key, choice in chosen.items() if key not in ignored]:
        requested |= set(table.arguments(name, keys | extra).values())
        own = table.own_keys(name, extra)
        if closed and (clashes := own.keys() & keys.keys()):
            raise UserError(f"{name} declares {min(clashes)}, which the problem has; choose another name")
        keys |= own
    for key in (
        {"data.name", "model.name"} - chosen.keys() if not closed else ()
    ):  # They may be mere labels there.
        keys[key] = keys[key]._replace(setting=dataclasses.replace(keys[key].setting, choices=()))
    if not closed:
        return keys | extra
    unused = ignored | {key for key, entry in keys.items() if entry.setting.on_request} - requested
    used = {key: entry for key, entry in keys.items() if key not in unused}
    return used | {key: entry for key, entry in extra.items() if key in requested}


def catalogue() -> Iterator[tuple[str, str, Declared]]:
    """Every key that any run can have, with the name of a problem or component that brings it."""
    for problem in PROBLEMS:
        keys, closed = _problem_keys(problem)
        for key, entry in keys.items() if closed else ():
            yield problem, key, entry
            if isinstance(table := entry.setting.choices, Table):
                for name in table:
                    yield from ((name, *item) for item in table.own_keys(name, ()).items())


def readable_extra(extra: Schema) -> set[str]:
    """Those keys of `extra` that some rule, backbone or source has an argument for."""
    shared, _ = _problem_keys("")
    tables = [entry.setting.choices for entry in shared.values()]
    return {
        key
        for table in tables
        if isinstance(table, Table)
        for name in table
        for key in table.arguments(name, shared | extra).values()
        if key in extra
    }


def free_keys() -> set[str]:
    """The keys that change no result beyond rounding."""
    return {key for _, key, entry in catalogue() if entry.setting.change is Change.FREELY}
