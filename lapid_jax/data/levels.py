"""Which values are black and white in images of more than 8 bits, whose files do not say."""

from collections.abc import Iterable, Mapping

import numpy as np

from lapid_jax.errors import UserError

Span = tuple[float, float]
Levels = Mapping[bool, Span]
"""Black and white for a set's images of floats (True) and of integers (False)."""

_USUAL_WHITES = (255, 1023, 4095, 16383, 65535)
_STRAY = 1e-4  # The share of pixels at either end that may be faults of the sensor.


def span_of(pixels: np.ndarray) -> tuple[bool, Span]:
    """Whether they are floats, and their least and greatest value."""
    if not np.isfinite(pixels).all():
        raise UserError("it has pixels that are not finite numbers")
    low, high = np.quantile(pixels, [_STRAY, 1 - _STRAY], method="nearest").tolist()
    return pixels.dtype.kind == "f", (low, high) if low < high else (float(pixels.min()), float(pixels.max()))


def _black_and_white(is_float: bool, low: float, high: float) -> Span:
    """The least usual range that holds the values, unless they would hardly show in it."""
    whites = (1, *_USUAL_WHITES) if is_float else _USUAL_WHITES
    white = next((white for white in whites if high <= white), None)
    if white and low >= 0 and (high - low >= white / 8 or low == high):
        return 0, white
    return low, high if high > low else low + 1


def shared(spans: Iterable[tuple[bool, Span]]) -> Levels:
    """One range for a whole set, so that a dark picture stays darker than the rest."""
    ends: dict[bool, list[float]] = {}
    for is_float, span in spans:
        ends.setdefault(is_float, []).extend(span)
    return {
        is_float: _black_and_white(is_float, min(values), max(values)) for is_float, values in ends.items()
    }


def eight_bit(pixels: np.ndarray, levels: Levels) -> np.ndarray:
    """On the set's range, or on their own if the set has no image of their kind."""
    is_float, span = span_of(pixels)
    black, white = levels.get(is_float) or _black_and_white(is_float, *span)
    scaled = (pixels.astype(np.float32) - black) * np.float32(255 / (white - black))
    if np.mean(np.abs(scaled - 127.5) > 255) > 0.05:
        raise UserError(
            f"its values run from {span[0]:g} to {span[1]:g}, and the examples' from {black:g} to {white:g}"
        )
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)
