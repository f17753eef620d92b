"""The one exception for problems that a user can fix."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class UserError(ValueError):
    """Bad input or settings. The command line prints the message alone, with no traceback."""


class UnknownName(UserError):
    """A name that no table holds."""


class Stopped(KeyboardInterrupt):
    """A signal asked the process to end."""

    def __init__(self, signal_number: int, message: str = "stopped") -> None:
        super().__init__(message)
        self.signal_number = signal_number


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """An error that suggests the nearest known name, and lists them all when they are few."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
    choices = f" Choices: {', '.join(names)}." if len(names) <= 30 else ""
    return UnknownName(f"unknown {kind} {name!r}; did you mean {nearest!r}?{choices}")


def choose(kind: str, name: str, options: Mapping[str, T]) -> T:
    """`options[name]`, or a helpful error."""
    if name not in options:
        raise unknown(kind, name, options)
    return options[name]


def some(names: Iterable[object], shown: int = 5) -> str:
    """The first few of `names` for a one-line message."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:shown]) + (f" and {len(listed) - shown} more" if len(listed) > shown else "")
