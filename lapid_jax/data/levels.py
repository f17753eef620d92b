"""Which values are black and white in images of more than 8 bits, whose files do not say."""

from collections.abc import Iterable, Mapping

import numpy as np

from lapid_jax.errors import UserError

Span = tuple[float, float]
Levels = Mapping[bool, Span]
"""Black and white for a set's images of floats (True) and of integers (False)."""

_USUAL_WHITES = (255, 1023, 4095, 16383, 65535)


def span_of(pixels: np.ndarray) -> tuple[bool, Span]:
    """Whether they are floats, and their least and greatest value."""
    if not np.isfinite(pixels).all():
        raise UserError("it has pixels that are not finite numbers")
    # A few pixels at either end may be faults of the sensor.
    stray = min(pixels.size // 1024, 4) + pixels.size // 10_000
    ends = [stray, pixels.size - 1 - stray]
    low, high = np.partition(pixels, ends, axis=None)[ends].tolist()
    return pixels.dtype.kind == "f", (low, high) if low < high else (float(pixels.min()), float(pixels.max()))


def _black_and_white(is_float: bool, low: float, high: float, of_set: bool) -> Span:
    """The least usual range that holds the values. A whole set that would hardly show in it is stretched."""
    whites = (1, *_USUAL_WHITES) if is_float else _USUAL_WHITES
    if low >= 0 and (white := next((white for white in whites if high <= white), None)):
        # Values up to 1 or 255 are nearly always meant so, however dark they are.
        faint = 0 < high - low < white / (64 if white <= 255 else 8)
        if not (faint and of_set):
            return 0, white
    return low, high if high > low else low + 1


def shared(spans: Iterable[tuple[bool, Span]]) -> Levels:
    """One range for a whole set, so that a dark picture stays darker than the rest."""
    ends: dict[bool, list[float]] = {}
    for is_float, span in spans:
        ends.setdefault(is_float, []).extend(span)
    return {
        kind: _black_and_white(kind, min(values), max(values), of_set=True) for kind, values in ends.items()
    }


def eight_bit(pixels: np.ndarray, levels: Levels) -> np.ndarray:
    """On the set's range, or on their own if the set has no image of their kind."""
    is_float, span = span_of(pixels)
    black, white = levels.get(is_float) or _black_and_white(is_float, *span, of_set=False)
    scaled = (pixels.astype(np.float32) - black) * np.float32(255 / (white - black))
    if np.mean(np.abs(scaled - 127.5) > 255) > 0.05:
        raise UserError(
            f"its values run from {span[0]:g} to {span[1]:g}, and the examples' from {black:g} to {white:g}"
        )
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)
