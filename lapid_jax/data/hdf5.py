"""The HDF5 files that Torchmeta makes of a benchmark."""

import functools
import io
from pathlib import Path

from lapid_jax.data.archives import Member
from lapid_jax.data.images import Picture

_OMNIGLOT_HALVES = ("images_background/", "images_evaluation/")


def read_torchmeta(path: Path) -> dict[str, list[Picture]]:
    """Each array's pictures, by its path in the file. An array holds pixels, or an encoded image a row."""
    import h5py  # Only this form needs it.

    classes: dict[str, list[Picture]] = {}

    def encoded(array: h5py.Dataset, row: int) -> io.BytesIO:
        return io.BytesIO(array[row].tobytes())

    def visit(name: str, array: h5py.Group | h5py.Dataset) -> None:
        if isinstance(array, h5py.Group):
            return
        if array.ndim == 1:
            rows = range(len(array))
            classes[name] = [Member(f"{name}/{row}", functools.partial(encoded, array, row)) for row in rows]
        else:  # Torchmeta stores Omniglot as white ink on black.
            classes[name] = list(255 - array[()] if name.startswith(_OMNIGLOT_HALVES) else array[()])

    h5py.File(path).visititems(visit)  # It stays open for as long as a picture is kept.
    return classes
