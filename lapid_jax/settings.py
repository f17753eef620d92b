"""How a component declares its settings, and is built from them.

A setting is an argument with a default, annotated as in `rank: Annotated[int, Setting("…", low=1)] = 5`.
In a `Group`, `setting` says the same more briefly.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar, get_args, get_origin

from lapid_jax.errors import UserError, choose, unknown

T = TypeVar("T")
Values = Mapping[str, Any]
"""Settings by dotted key: booleans, numbers, strings, or tuples of one of those."""
Component = Callable[..., Any]
EXTRA = "extra."


class Change(enum.Enum):
    """When a setting may differ from what a run was trained with."""

    NEVER = "never"
    GROW = "upwards, on resuming"
    UNLEARNED = "in an evaluation, if its rule has learned nothing"
    EVALUATION = "in an evaluation"
    FREELY = "at any time"  # It changes no result beyond rounding.


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a config key means. Its name, type and default are those of the argument that it annotates."""

    help: str
    change: Change = Change.NEVER
    low: float = -math.inf
    high: float = math.inf
    choices: Collection[Any] = ()
    key: str = ""
    """The key, where it is not `section.argument`."""
    on_request: bool = False
    """It exists only if the chosen rule or source has an argument of its name."""
    own: bool = False
    """Its value, a whole number, suits one component: choosing another forgets it, and 0 asks for the default."""

    def __repr__(self) -> str:
        return repr(self.help)


def setting(default: T, help: str, change: Change = Change.NEVER, **more: Any) -> T:
    """A field of a `Group`, with the arguments of `Setting`."""
    return dataclasses.field(default=default, metadata={"setting": Setting(help, change, **more)})


class Usual(int):
    """The default of an `own` setting. In a config whose component is then assigned another, it follows that one."""


class Declared(NamedTuple):
    """A setting with the argument that takes it."""

    argument: str
    default: Any
    setting: Setting
    item: type = float
    """The type of a list's items, where the default has none to show it."""

    def parse(self, key: str, value: object) -> Any:
        """`value`, which may be command-line text, checked and in the type of the default."""
        if self.setting.own and (value in (0, "0") or isinstance(value, Usual)):
            return Usual(self.default)
        if not isinstance(self.default, tuple):
            return self._scalar(key, value, type(self.default))
        if isinstance(value, str):
            value = [item.strip(" '\"") for item in value.strip("()[] ").split(",") if item.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        kind = type(self.default[0]) if self.default else self.item
        return tuple(self._scalar(key, item, kind) for item in items)

    def _scalar(self, key: str, value: Any, kind: type) -> Any:
        try:
            parsed = (
                _BOOLEANS[str(value).lower()]
                if kind is bool
                else kind(value if kind is str else float(value))
            )
            if kind in (int, float) and not (math.isfinite(parsed) and parsed == float(value)):
                raise ValueError(value)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise UserError(f"{key} must be {_KINDS[kind]}, got {value!r}") from None
        low, high = self.setting.low, min(self.setting.high, 2**31 - 1 if kind is int else math.inf)
        if kind in (int, float) and not low <= parsed <= high:
            bound = f"at least {low}" if parsed < low else f"at most {high}"
            raise UserError(f"{key} must be {bound}, got {value}")
        if self.setting.choices and parsed not in self.setting.choices:
            raise unknown(key, str(parsed), map(str, self.setting.choices))
        return parsed


_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number"}


def plain(value: object) -> Any:
    """`value` as a config holds it, or None if it cannot."""
    if not isinstance(value, list | tuple):
        return value if type(value) in (bool, int, float, str) else None
    if not all(type(item) in (bool, int, float, str) for item in value):
        return None
    return tuple(map(float, value)) if float in map(type, value) else tuple(value)


@functools.cache
def _parameters(component: Component) -> Mapping[str, inspect.Parameter]:
    with contextlib.suppress(NameError):  # An annotation may name what only a type checker imports.
        return inspect.signature(component, eval_str=True).parameters
    return inspect.signature(component).parameters


@functools.cache
def declared(component: Component, section: str) -> Mapping[str, Declared]:
    """The settings that a function or a dataclass annotates, by key."""
    found, fields = {}, getattr(component, "__dataclass_fields__", {})
    for name, parameter in _parameters(component).items():
        kind, notes = parameter.annotation, [*fields[name].metadata.values()] if name in fields else []
        if get_origin(kind) is Annotated:
            kind, *notes = get_args(kind)
        for note in (note for note in notes if isinstance(note, Setting)):
            if (default := plain(parameter.default)) is None:
                raise UserError(f"the setting {name} needs a number, a string or a list as its default")
            entry = Declared(name, float(default) if kind is float else default, note, *get_args(kind)[:1])
            found[note.key or f"{section}.{name}".lstrip(".")] = entry
    return found


@dataclasses.dataclass(frozen=True)
class Group:
    """A frozen dataclass of settings, as in `class Episodes(Group, section="episode")`."""

    section: ClassVar[str]

    def __init_subclass__(cls, section: str = "") -> None:
        cls.section = section

    @classmethod
    def settings(cls) -> Mapping[str, Declared]:
        """Its settings, by key."""
        return declared(cls, cls.section)  # type: ignore[arg-type]

    @classmethod
    def read(cls, config: Values) -> Self:
        """Its values in a resolved config. One that the run does not use has its default."""
        keys = cls.settings()
        return cls(**{entry.argument: config[key] for key, entry in keys.items() if _has(config, key)})


def _has(config: Values, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return name in (config.get(section, {}) if section else config)


class Traits(NamedTuple):
    """What a component says of itself."""

    uses: tuple[type[Group], ...] = ()
    """Of a problem: the groups of settings that it reads."""
    ignores: tuple[str, ...] = ()
    """Keys that have no effect once it is chosen."""
    looks_ahead: bool = False
    """Of a rule: it evaluates the loss again, after a trial step."""
    learns_rule: bool = True
    """Of an adjoint or an estimator: it gives a rule's own weights a gradient."""
    learns_unadapted: bool = True
    """Of an estimator: it gives a gradient to weights that the inner loop leaves alone."""


def says(traits: Traits) -> Callable[[T], T]:
    """A decorator that gives a function or a class its traits."""

    def decorate(component: T) -> T:
        component.traits = traits  # type: ignore[attr-defined]
        return component

    return decorate


def traits_of(component: Component) -> Traits:
    """Binding some arguments keeps a component's traits. A subclass has its own."""
    return getattr(getattr(component, "func", component), "__dict__", {}).get("traits", Traits())


class Table(dict[str, Callable[..., T]]):
    """Components of one kind by name. The one that `section.name` chooses adds its settings to the section."""

    def __init__(self, section: str, entries: Mapping[str, Callable[..., T]], shares: bool = True) -> None:
        """With `shares`, a component also gets those keys of its section that others declare and it names."""
        super().__init__(entries)
        self.section, self._shares = section, shares
        self._usual = {
            key: entry for piece in entries.values() for key, entry in declared(piece, section).items()
        }

    def arguments(self, name: str, shared: Collection[str]) -> dict[str, str]:
        """The key that each argument of a component takes, among `shared` and its own."""
        component, own = self[name], self.own_keys(name, shared)
        keys = {entry.argument: key for key, entry in own.items()}
        for argument in _parameters(component).keys() - keys.keys():
            candidates = [f"{self.section}.{argument}"] if self._shares else []
            for key in [*candidates, EXTRA + argument]:
                if key in shared and key not in traits_of(component).ignores:
                    keys.setdefault(argument, key)
        return keys

    def own_keys(self, name: str, shared: Collection[str]) -> dict[str, Declared]:
        """What a component annotates, and any bare argument that a built-in one annotates."""
        component = self[name]
        own = dict(declared(component, self.section))
        for argument, parameter in _parameters(component).items():
            key = f"{self.section}.{argument}"
            if key in self._usual and key not in own and EXTRA + argument not in shared:
                if parameter.default is parameter.empty:
                    own[key] = self._usual[key]
                elif (default := plain(parameter.default)) is not None:
                    like = self._usual[key].setting
                    own[key] = Declared(argument, default, Setting(like.help, like.change, own=like.own))
        return {key: entry for key, entry in own.items() if key not in traits_of(component).ignores}

    def title(self, config: Values) -> str:
        """The chosen component's name, with those of its own settings that make it another than the usual."""
        name = config[f"{self.section}.name"]
        unusual = [
            f"{entry.argument}={config[key]}"
            for key, entry in declared(self[name], self.section).items()
            if entry.setting.change is Change.NEVER and config[key] != entry.default
        ]
        return f"{name} ({', '.join(unusual)})" if unusual else name

    def build(self, config: Values) -> T:
        """Calls the component that a resolved config chooses, with its settings."""
        name = config[f"{self.section}.name"]
        component = choose(f"{self.section}.name", name, self)
        shared = [f"{section}.{key}" for section in (self.section, "extra") for key in config[section]]
        return component(**{argument: config[key] for argument, key in self.arguments(name, shared).items()})
