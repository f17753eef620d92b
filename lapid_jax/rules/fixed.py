"""Rules with nothing to learn."""

from typing import Annotated

import optax

from lapid_jax import controller
from lapid_jax.rules.base import Accumulate, Decay, Rule, savable
from lapid_jax.settings import Change, Setting


def fixed(tx: optax.GradientTransformation) -> Rule:
    """Any optax transformation as a rule, with nothing to learn."""
    return Rule(init=lambda key, params: {}, optimizer=lambda learned: tx)


@savable
def sgd(learning_rate: float = 0.01) -> Rule:
    """Gradient descent, the inner rule of MAML."""
    return fixed(optax.sgd(learning_rate))


@savable
def pid(
    learning_rate: float = 0.01,
    kp: Annotated[float, Setting("The proportional gain", Change.EVALUATION)] = 1.0,
    ki: Annotated[float, Setting("The integral gain", Change.EVALUATION)] = 1.0,
    kd: Annotated[float, Setting("The derivative gain", Change.EVALUATION)] = 1.0,
    decay: Decay = 0.9,
    accumulate: Accumulate = True,
) -> Rule:
    """`lapid_jax.pid` with fixed gains."""
    return fixed(controller.pid(learning_rate, kp, ki, kd, decay, accumulate=accumulate))
