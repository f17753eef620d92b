"""Meta reinforcement learning, with REINFORCE as the inner loss."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from lapid_jax.learners.adaptation import Adaptation, InnerLoop
from lapid_jax.models.perceptron import Perceptron, init_perceptron
from lapid_jax.outer.trust_region import PolicySearch, TrustRegion
from lapid_jax.problems.base import Problem, Seen, Tasks
from lapid_jax.problems.environments import ENVIRONMENTS, Rollouts, policy, ratio_loss, roll_out, surrogate
from lapid_jax.rules import RULES
from lapid_jax.rules.base import Rule, stepwise
from lapid_jax.settings import Change, Group, Traits, says, setting, traits_of
from lapid_jax.weights import Arrays, Params, PyTree, Weights


@dataclasses.dataclass(frozen=True)
class _Tasks(Group, section="episode"):
    name: str = setting(
        "navigation", "The environment", Change.EVALUATION, choices=ENVIRONMENTS, key="data.name"
    )
    shots: int = setting(
        1, "Rollouts an update; twice as many are scored", Change.EVALUATION, low=1, high=1000
    )
    queries: int = setting(15, "Rollouts of the adapted policy in training", low=1, high=1000)
    extra_steps: int = setting(
        0, "Updates past rule.steps, at half the rate", Change.EVALUATION, low=0, key="eval.extra_steps"
    )


class Experience(NamedTuple):
    """All rollouts of one task."""

    inner: Rollouts
    """With leading axes `(inner steps, batches a step)`."""
    final: Rollouts
    noise: jax.Array


def _batch(rollouts: Rollouts, index: int) -> Rollouts:
    return jax.tree.map(lambda x: x[index], rollouts)


def _mean_return(rollouts: Rollouts) -> jax.Array:
    return rollouts.rewards.sum(-2).mean()


def _for_rollouts(rule: Rule, trained_steps: int) -> Rule:
    """The rule with its look-ahead on a step's first batch.

    Past the trained steps it starts again from a fresh state, at half its rate: memory that training
    never used, such as a one-step LA-PID's integral, has untrained gains.
    """

    def optimizer(learned: PyTree) -> optax.GradientTransformation:
        tx = optax.with_extra_args_support(rule.optimizer(learned))

        def update(grads: PyTree, memory: PyTree, params: PyTree, step: jax.Array, **extra: Any) -> PyTree:
            fixed, batches = extra["aux"]

            def value_fn(part: Params) -> jax.Array:
                return surrogate(fixed | part, _batch(batches, 0))

            memory = optax.tree.where(step % max(trained_steps, 1) == 0, tx.init(params), memory)
            look_ahead = {"value_fn": value_fn, "grad": jax.grad(value_fn)(params)}
            updates, memory = tx.update(grads, memory, params, **extra | look_ahead)
            return optax.tree.scale(jnp.where(step < trained_steps, 1, 0.5), updates), memory

        return stepwise(tx.init, update)

    return rule._replace(optimizer=optimizer)


@says(Traits(uses=(_Tasks, Perceptron, InnerLoop, TrustRegion), ignores=("data.placement",)))
def reinforcement(config: ConfigDict, seen: Seen | None = None, splits: Collection[str] = ()) -> Problem:
    """A Gaussian policy that adapts on `episode.shots` rollouts an update, and twice as many when scored."""
    settings, trained, hidden = (
        _Tasks.read(config),
        Adaptation.from_config(config),
        Perceptron.read(config).hidden,
    )
    world = ENVIRONMENTS[settings.name]
    trained = dataclasses.replace(trained, rule=_for_rollouts(trained.rule, trained.steps))
    extended = dataclasses.replace(trained, steps=trained.steps + settings.extra_steps)
    # A rule that looks ahead does so on one batch and steps on another. They share the update's rollouts.
    batches = 2 if traits_of(RULES[config.rule.name]).looks_ahead else 1

    def init(key: jax.Array) -> Weights:
        model_key, rule_key = jax.random.split(key)
        observation = jax.eval_shape(world.reset, key, key)[1]
        params = init_perceptron(model_key, [observation.size, *hidden, world.actions])
        params["log_std"] = jnp.zeros(world.actions)
        return {"backbone": params, "rule": trained.rule.init(rule_key, trained.adapted_part(params))}

    def inner_loss(params: Params, rollouts: Rollouts) -> tuple[jax.Array, PyTree]:
        # The surrogate is worth zero where it is taken. With the return added, a rule can read how well it does.
        return surrogate(params, _batch(rollouts, -1)) - _mean_return(rollouts), (params, rollouts)

    def explore(
        adaptation: Adaptation, weights: Weights, task: jax.Array, count: int, final_count: int
    ) -> Experience:
        task_key, inner_key, final_key, noise_key = jax.random.split(jax.random.wrap_key_data(task), 4)

        def loss(params: Params, keys: jax.Array) -> tuple[jax.Array, PyTree]:
            each = max(count // batches, 1)
            return inner_loss(
                params, jax.vmap(lambda key: roll_out(world, params, task_key, key, each))(keys)
            )

        keys, noise = jax.random.split(inner_key, (adaptation.steps, batches)), jax.random.key_data(noise_key)
        adapted, inner = adaptation.run(
            weights["rule"], weights["backbone"], loss, lambda _, step: step.aux[1], noise, keys
        )
        return Experience(inner, roll_out(world, adapted, task_key, final_key, final_count), noise)

    def collect(weights: Weights, task: jax.Array) -> tuple[Experience, jax.Array]:
        experience = explore(trained, weights, task, settings.shots, settings.queries)
        return experience, _mean_return(experience.final)

    def distribution(weights: Weights, experience: Experience) -> tuple[jax.Array, jax.Array]:
        adapted, _ = trained.run(
            weights["rule"],
            weights["backbone"],
            inner_loss,
            lambda *_: None,
            experience.noise,
            experience.inner,
        )
        return policy(adapted, experience.final.observations)

    def loss(new: PyTree, experience: Experience) -> jax.Array:
        return ratio_loss(new, experience.final)

    def divergence(old: PyTree, new: PyTree, experience: Experience) -> jax.Array:
        (old_mean, old_log_std), (mean, log_std) = old, new
        spread = (jnp.exp(2 * old_log_std) + (old_mean - mean) ** 2) * jnp.exp(-2 * log_std)
        return experience.final.mean(jnp.sum(log_std - old_log_std + (spread - 1) / 2, -1))

    def scored(weights: Weights, task: jax.Array, every_step: bool) -> Experience:
        count = 2 * settings.shots
        return explore(extended if every_step else trained, weights, task, count, count)

    def outputs(weights: Weights, task: jax.Array, every_step: bool) -> jax.Array:
        inner, final, _ = scored(weights, task, every_step)
        last = _mean_return(final)[None]
        return jnp.concatenate([jax.vmap(_mean_return)(inner), last]) if every_step else last

    def inspect(weights: Weights) -> Arrays:
        tasks = jax.random.key_data(jax.random.split(jax.random.key(0), 3))
        inner, final, _ = jax.jit(jax.vmap(lambda task: scored(weights, task, False)))(tasks)
        before = inner.observations[:, 0, 0] if trained.steps else final.observations
        return jax.device_get({"before": before[:, :, :8], "after": final.observations[:, :, :8]})

    return Problem(
        metric="return",
        higher_is_better=True,
        tasks=dict.fromkeys(("train", "val", "test"), Tasks(jax.random.key_data)),
        init=init,
        loss=PolicySearch(collect, distribution, loss, divergence),
        outputs=outputs,
        score=lambda mean_return, task: mean_return,
        inspect=inspect,
        backbone="perceptron",
        extra_steps=settings.extra_steps,
        protocol={"shots": 2 * settings.shots},
    )
