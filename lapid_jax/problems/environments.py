"""Environments as pure functions, and batched rollouts of a Gaussian policy in them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lapid_jax.models.perceptron import perceptron
from lapid_jax.weights import Params, PyTree

DISCOUNT = 0.99


class Environment(NamedTuple):
    """A family of tasks. The state is any pytree, and holds whatever the task hides."""

    reset: Callable[[jax.Array, jax.Array], tuple[PyTree, jax.Array]]
    """`reset(task_key, rollout_key)` gives `(state, observation)`. The first key alone decides the task."""
    step: Callable[[jax.Array, PyTree, jax.Array], tuple[PyTree, jax.Array, jax.Array, jax.Array]]
    """`step(key, state, action)` gives `(state, observation, reward, done)`."""
    actions: int
    horizon: int


def _reset_navigation(task_key: jax.Array, rollout_key: jax.Array) -> tuple[PyTree, jax.Array]:
    start = jnp.zeros(2)
    return (start, jax.random.uniform(task_key, (2,), minval=-0.5, maxval=0.5)), start


def _step_navigation(key: jax.Array, state: PyTree, action: jax.Array) -> PyTree:
    position, goal = state
    position += 0.1 * action.clip(-1, 1)
    arrived = jnp.all(jnp.abs(position - goal) < 0.01)
    return (position, goal), position, -jnp.linalg.norm(position - goal), arrived


ENVIRONMENTS = {"navigation": Environment(_reset_navigation, _step_navigation, actions=2, horizon=100)}


class Rollouts(NamedTuple):
    """Arrays of shape `(horizon, rollouts, ...)`. `alive` is 0 after a rollout's end."""

    observations: jax.Array
    actions: jax.Array
    log_densities: jax.Array
    advantages: jax.Array
    rewards: jax.Array
    alive: jax.Array

    def mean(self, values: jax.Array) -> jax.Array:
        """Over the steps that happened."""
        return jnp.sum(values * self.alive) / jnp.sum(self.alive)


def policy(params: Params, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean action for each observation, and the log standard deviation that they share."""
    means = perceptron(params, observations.reshape(-1, observations.shape[-1]))
    return means.reshape(*observations.shape[:-1], -1), jnp.maximum(params["log_std"], jnp.log(1e-6))


def log_density(distribution: tuple[jax.Array, jax.Array], actions: jax.Array) -> jax.Array:
    """Of those actions, less the constant."""
    mean, log_std = distribution
    return -jnp.sum(((actions - mean) * jnp.exp(-log_std)) ** 2 / 2 + log_std, -1)


def ratio_loss(distribution: tuple[jax.Array, jax.Array], rollouts: Rollouts) -> jax.Array:
    """A loss whose gradient is REINFORCE's. As a ratio, it keeps more of the meta-gradient than a log would."""
    ratio = jnp.exp(log_density(distribution, rollouts.actions) - rollouts.log_densities)
    return -rollouts.mean(ratio * rollouts.advantages)


def surrogate(params: Params, rollouts: Rollouts) -> jax.Array:
    """`ratio_loss` of the policy with those parameters."""
    return ratio_loss(policy(params, rollouts.observations), rollouts)


def _advantages(rollouts: Rollouts) -> jax.Array:
    """Discounted returns less a linear baseline in state and time, standardised."""

    def discount(later: jax.Array, reward: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = reward + DISCOUNT * later
        return total, total

    _, returns = jax.lax.scan(discount, 0 * rollouts.rewards[0], rollouts.rewards, reverse=True)
    state, time = rollouts.observations.clip(-10, 10), jnp.indices(returns.shape)[0, ..., None] / 100
    features = jnp.concatenate([state, state**2, time ** jnp.arange(4)], -1) * rollouts.alive[..., None]
    flat = features.reshape(returns.size, -1)
    gram = jnp.dot(flat.T, flat, precision="highest")
    # The ridge grows with the diagonal, so that it still counts in float32.
    fit = jnp.linalg.solve(
        gram + jnp.diag(1e-5 + 1e-6 * jnp.diag(gram)), jnp.dot(returns.ravel(), flat, precision="highest")
    )
    residual = returns - features @ fit
    centred = residual - rollouts.mean(residual)
    return centred * jax.lax.rsqrt(rollouts.mean(centred**2) + 1e-12)


def roll_out(
    environment: Environment, params: Params, task_key: jax.Array, key: jax.Array, count: int
) -> Rollouts:
    """`count` rollouts in one task. They are data: no derivative passes through them."""
    params = jax.lax.stop_gradient(params)
    reset_key, step_key, action_key = jax.random.split(key, 3)
    state, observation = jax.vmap(environment.reset, (None, 0))(task_key, jax.random.split(reset_key, count))
    start = state, observation.reshape(count, -1).astype(float)

    def step(carry: PyTree, random: PyTree) -> PyTree:
        (state, observation), alive = carry
        keys, noise = random
        mean, log_std = distribution = policy(params, observation)
        action = mean + jnp.exp(log_std) * noise
        state, following, reward, done = jax.vmap(environment.step)(keys, state, action)
        record = Rollouts(
            observation, action, log_density(distribution, action), alive, jnp.where(alive, reward, 0), alive
        )
        # A finished rollout stands still, so that whatever the environment does past its end cannot matter.
        alive *= 1 - done
        return ((state, jnp.where(alive[:, None], following.reshape(count, -1), observation)), alive), record

    shape = (environment.horizon, count)
    random = jax.random.split(step_key, shape), jax.random.normal(action_key, (*shape, environment.actions))
    _, rollouts = jax.lax.scan(step, (start, jnp.ones(count)), random)
    return rollouts._replace(advantages=_advantages(rollouts))
