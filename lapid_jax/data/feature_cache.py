"""Features of images that were encoded before, by a digest of their pixels and of the network."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence

from lapid_jax.files import cache_folder

MAX_ROWS = 120_000
"""More than the largest support set. Rows give way at random, since a job of just too many needs the oldest next."""


@contextlib.contextmanager
def _table() -> Iterator[sqlite3.Connection]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(cache_folder() / "features.sqlite")) as connection, connection:
        connection.execute("CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, row BLOB)")
        yield connection


def _optional() -> contextlib.suppress:
    """A cache that is full, busy, damaged or read-only costs only time."""
    return contextlib.suppress(sqlite3.Error, OSError)


def recall(keys: Sequence[bytes]) -> dict[bytes, bytes]:
    """The rows of those keys that are known."""
    found: dict[bytes, bytes] = {}
    with _optional(), _table() as table:
        for key in keys:
            found.update(table.execute("SELECT key, row FROM features WHERE key = ?", [key]))
    return found


def remember(rows: Mapping[bytes, bytes]) -> None:
    """Stores rows by key."""
    with _optional(), _table() as table:
        table.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows.items())
        excess = table.execute("SELECT count(*) FROM features").fetchone()[0] - MAX_ROWS
        if excess > 0:
            chosen = "SELECT rowid FROM features ORDER BY random() LIMIT ?"
            table.execute(f"DELETE FROM features WHERE rowid IN ({chosen})", [excess])
