"""Regression with a task sampler and a loss of your own.

lapid train --config examples/own_regression.py
"""

import functools

import jax
import optax

from lapid_jax.extend import PROBLEMS, SAMPLERS
from lapid_jax.problems import regression


def lines(key, count):
    """`count` inputs and targets of one task, a row each."""
    slope_key, input_key = jax.random.split(key)
    x = jax.random.normal(input_key, (count, 1))
    return x, x * jax.random.normal(slope_key)


def huber(predictions, targets):
    return optax.huber_loss(predictions, targets).mean()


SAMPLERS["lines"] = lines
PROBLEMS["robust_regression"] = functools.partial(regression, loss_fn=huber)


def get_config():
    return {"base": "sinusoid", "problem": "robust_regression", "data.name": "lines", "train.steps": 500}
