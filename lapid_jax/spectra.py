"""Singular-value spectra of gradients, as ModGrad's supplement measures them."""

import numpy as np


def spectrum(matrices: np.ndarray) -> np.ndarray:
    """Each matrix's singular values, largest first, as shares of their sum. A zero matrix gives zeros."""
    values = np.linalg.svd(matrices, compute_uv=False)
    return values / np.maximum(values.sum(-1, keepdims=True), np.finfo(values.dtype).tiny)


def moments(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of the index, counted from 1, under each spectrum. A low-pass filter lowers both.

    Examples:
        >>> print(*moments(spectrum(np.eye(2))))
        1.5 0.25
    """
    index = np.arange(1, shares.shape[-1] + 1)
    mean = shares @ index
    return mean, shares @ index**2 - mean**2
