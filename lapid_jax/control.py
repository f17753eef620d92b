"""Two analyses of a PID optimizer.

`Continuous` is Theorem 3.1 of the LA-PID paper. It does not predict `lapid_jax.pid`: it calls the gains
`(0.1, 0.1, 0.3)` overdamped, and they overshoot by half. `poles` and `largest_stable_curvature` are exact.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class Continuous:
    """The second-order system `s² + (kp + 1)/kd·s + ki/kd`, with its step response scaled to settle at 1.

    Examples:
        >>> system = Continuous(kp=1.0, ki=4.0, kd=1.0)
        >>> system.regime, system.damping_ratio, round(system.overshoot, 3)
        ('underdamped', 0.5, 0.163)
    """

    kp: float
    ki: float
    kd: float

    def __post_init__(self) -> None:
        if not (self.ki > 0 and self.kd > 0 and math.isfinite(self.kp + self.ki + self.kd)):
            raise ValueError(f"the continuous model needs finite gains, with ki and kd positive; got {self}")

    @property
    def damping_ratio(self) -> float:
        """`ξ = (kp + 1) / (2·√(ki·kd))`."""
        return (self.kp + 1) / (2 * math.sqrt(self.ki * self.kd))

    @property
    def natural_frequency(self) -> float:
        """`ω = √(ki / kd)`."""
        return math.sqrt(self.ki / self.kd)

    @property
    def regime(self) -> str:
        """`negatively damped`, `undamped`, `underdamped`, `critically damped` or `overdamped`."""
        ratio = self.damping_ratio
        if ratio <= 0:
            return "undamped" if ratio == 0 else "negatively damped"
        if math.isclose(ratio, 1):
            return "critically damped"
        return "underdamped" if ratio < 1 else "overdamped"

    @property
    def overshoot(self) -> float:
        """How far the response passes 1, as a fraction. Infinite if it grows without bound."""
        ratio = self.damping_ratio
        if ratio < 0:
            return math.inf
        return math.exp(-math.pi * ratio / math.sqrt(1 - ratio**2)) if ratio < 1 else 0.0

    @property
    def settling_time(self) -> float:
        """Three time constants of the slowest pole: the theorem's `6·kd / (kp + 1)` unless overdamped."""
        slowest = max(pole.real for pole in self._poles())
        return -3 / slowest if slowest < 0 else math.inf

    @property
    def period(self) -> float:
        """Of the oscillation. Infinite if there is none."""
        frequency = abs(self._poles()[0].imag)
        return 2 * math.pi / frequency if frequency and self.regime != "critically damped" else math.inf

    def _poles(self) -> tuple[complex, complex]:
        ratio, frequency = self.damping_ratio, self.natural_frequency
        spread = np.sqrt(complex(ratio**2 - 1))
        return complex(frequency * (spread - ratio)), complex(-frequency * (spread + ratio))

    def step_response(self, times: ArrayLike) -> np.ndarray:
        """The response at those times to a unit step at time 0."""
        t = np.asarray(times, float)
        a, b = self._poles()
        if math.isclose(abs(self.damping_ratio), 1):
            return 1 - np.exp(a.real * t) * (1 - a.real * t)
        return 1 - ((b * np.exp(a * t) - a * np.exp(b * t)) / (b - a)).real


def ziegler_nichols_gain(rate: float) -> float:
    """The `kd` that is a third of the period when `kp = ki = rate`.

    This is Eq. 9 of the paper with its missing factor of 4 restored. It is far too large to use as a gain.

    Examples:
        >>> round(ziegler_nichols_gain(0.01), 2)
        464.15
    """
    if not rate > 0:
        raise ValueError(f"the rate must be positive, got {rate}")
    return rate / 4 + 1 / 2 + (1 + 16 * math.pi**2 / 9) / (4 * rate)


def _slopes(kp: float, ki: float, kd: float, decay: float) -> tuple[float, float]:
    """How the characteristic polynomial's linear and constant coefficients grow with curvature."""
    return kp + (1 - decay) * kd, decay * (ki - kp) - (1 - decay) * kd


def poles(curvature: float, kp: float, ki: float, kd: float, decay: float = 0.9) -> np.ndarray:
    """The two poles of `pid(1.0, kp, ki, kd, decay)` on `curvature·θ²/2`. Inside the unit circle, it converges."""
    linear, constant = _slopes(kp, ki, kd, decay)
    return np.roots([1, curvature * linear - 1 - decay, curvature * constant + decay])


def largest_stable_curvature(kp: float, ki: float, kd: float, decay: float = 0.9) -> float:
    """`pid(1.0, kp, ki, kd, decay)` converges on every positive curvature below this, and on none above.

    For another learning rate, divide by it.

    Examples:
        >>> round(largest_stable_curvature(0.01, 0.01, 0.0))
        380
    """
    linear, constant = _slopes(kp, ki, kd, decay)
    # Jury's conditions on p(z): p(1) > 0, p(−1) > 0, and p(0) < 1.
    if linear + constant <= 0:
        return 0.0
    conditions = [(2 + 2 * decay, linear - constant), (1 - decay, constant)]
    return min(room / slope for room, slope in conditions if slope > 0)
