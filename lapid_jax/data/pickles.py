"""Reads pickles of arrays, lists and dicts without running any code that they name."""

import codecs
import collections
import pickle
from typing import Any

import numpy as np

from lapid_jax.data.archives import File
from lapid_jax.errors import UserError


class _Dtype:
    """Stands in for `np.dtype`, whose real pickled state can turn plain bytes into object pointers."""

    def __init__(self, code: str | bytes, *flags: Any) -> None:
        self.dtype = np.dtype(_unwrapped(code))
        if self.dtype.kind not in "biufSU":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(_unwrapped(state[1]))


def _array(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


class _Array:
    """Stands in for the empty array that NumPy's pickles make first and fill afterwards."""

    def __init__(self, *empty: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.array = _array(data, dtype, shape, "F" if fortran else "C")


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _array,
    ("numpy", "scalar"): lambda dtype, data: _array(data, dtype, ()).item(),
    ("_codecs", "encode"): lambda text, encoding: codecs.latin_1_encode(text)[0],
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): lambda *factory: {},
    ("builtins", "list"): list,
    ("__builtin__", "list"): list,
}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.partition(".")[0], name)
        if key not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only plain data is read")
        return _ALLOWED[key]


def _unwrapped(value: Any) -> Any:
    """With real arrays, and with Python 2's strings as text."""
    if isinstance(value, dict):
        return {_unwrapped(key): _unwrapped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unwrapped, value))
    if isinstance(value, bytes):
        return value.decode("latin1")
    return value.array if isinstance(value, _Array) else value


def load_pickle(path: File) -> Any:
    """The dict or list that a pickle holds, whether Python 2 or 3 wrote it."""
    try:
        with path.open("rb") as file:
            # As bytes, an array's data is held once.
            return _unwrapped(_DataOnly(file, encoding="bytes").load())
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise UserError(f"cannot read {path}: {error}") from error
