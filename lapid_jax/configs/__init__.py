"""One file for each named config."""

from pathlib import Path

NAMED = {path.stem: path for path in sorted(Path(__file__).parent.glob("[!_]*.py"))}
