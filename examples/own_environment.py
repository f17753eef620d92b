"""Reinforcement learning in an environment of your own: a cart must hold a hidden speed.

lapid train --config examples/own_environment.py
"""

import jax
import jax.numpy as jnp

from lapid_jax.extend import ENVIRONMENTS, Environment


def reset(task_key, rollout_key):
    speed, target = jnp.zeros(1), jax.random.uniform(task_key, minval=-1, maxval=1)
    return (speed, target), speed


def step(key, state, action):
    speed, target = state
    speed = 0.5 * speed + action.clip(-1, 1)
    return (speed, target), speed, -((speed[0] - target) ** 2), False


ENVIRONMENTS["cart"] = Environment(reset, step, actions=1, horizon=20)


def get_config():
    return {"base": "navigation", "data.name": "cart", "model.hidden": (16,), "train.steps": 50}
