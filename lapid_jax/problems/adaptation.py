"""The inner loop that a config asks for, on a flat dict of named parameters."""

import dataclasses
import fnmatch
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from lapid_jax import rules
from lapid_jax.config import call_with
from lapid_jax.configs import defaults
from lapid_jax.errors import UserError, choose, some
from lapid_jax.inner_loop import InnerStep, adapt
from lapid_jax.rules.base import stepwise

Params = dict[str, jax.Array]
RULES: dict[str, Callable[..., rules.Rule]] = {
    "lapid": rules.lapid,
    "modgrad": rules.modgrad,
    "alfa": rules.alfa,
    "layer_rates": rules.layer_rates,
    "meta_sgd": rules.meta_sgd,
    "pid": rules.pid,
    "sgd": rules.sgd,
}
# The loop's own keys, and those that a config or the `paper` preset sets whatever the method.
_ANY_RULE = {"name", "steps", "first_order", "remat", "noise", "generated", "inputs", "context_limit"}


def make_rule(config: ConfigDict) -> rules.Rule:
    """The rule `rule.name`, given those settings of `rule` and `extra` that its function takes."""
    settings = config.rule
    factory = choose("rule", settings.name, RULES)
    taken, usual = inspect.signature(factory).parameters, defaults.get_config().rule
    for name in sorted(set(settings) - set(taken) - _ANY_RULE):
        if settings[name] != usual[name]:
            raise UserError(f"the rule {settings.name} does not use rule.{name}")
    rule = call_with(factory, settings, config.extra)
    if not isinstance(rule, rules.Rule):
        raise UserError(
            f"the rule {settings.name} must return a Rule; lapid_jax.rules.fixed makes one of an optax optimizer"
        )
    return rule


def _with_noise(
    tx: optax.GradientTransformation, size: float, keys: jax.Array
) -> optax.GradientTransformation:
    """`tx` on noisy gradients. The loss stays exact: a look-ahead that met the same noise would chase it."""
    inner = optax.with_extra_args_support(tx)

    def update(grads: Any, memory: Any, params: Any, step: jax.Array, **extra: Any) -> Any:
        noisy = optax.tree.add_scale(grads, size, optax.tree.random_like(keys[step], grads))
        return inner.update(noisy, memory, params, **extra | {"grad": noisy})

    return stepwise(inner.init, update)


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """A rule, the parameters that it changes, and how it is differentiated."""

    rule: rules.Rule
    steps: int
    patterns: tuple[str, ...]
    first_order: bool
    remat: bool
    noise: float
    """The standard deviation of Gaussian noise on every entry of the inner gradients."""

    @classmethod
    def from_config(cls, config: ConfigDict, large: bool = False) -> "Adaptation":
        """`large` says that keeping every step's activations would take much memory."""
        settings = config.rule
        remat = settings.remat == "always" or (settings.remat == "auto" and large)
        return cls(
            make_rule(config),
            settings.steps,
            config.model.adapt,
            settings.first_order,
            remat,
            settings.noise,
        )

    def adapts(self, name: str) -> bool:
        """Whether the inner loop changes that parameter."""
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns)

    def adapted_part(self, params: Params) -> Params:
        """The tree that the rule sees."""
        if not self.patterns or not all(fnmatch.filter(params, pattern) for pattern in self.patterns):
            raise UserError(f"each of model.adapt={self.patterns} must match a parameter: {some(params, 8)}")
        return {name: value for name, value in params.items() if self.adapts(name)}

    def run(
        self,
        learned: Any,
        params: Params,
        loss_fn: Callable[[Params, Any], tuple[jax.Array, Any]],
        probe: Callable[[Params, InnerStep], Any],
        noise: jax.Array | None = None,
        inputs: Any = None,
    ) -> tuple[Params, Any]:
        """All parameters after adapting, and `probe(all_parameters_before_the_step, step)` for each step.

        `loss_fn(params, row)` gets the step's row of `inputs`, and gives `(loss, aux)`. `noise` is key
        data for `rule.noise`: without it, every task meets the same noise.
        """
        tx = self.rule.optimizer(learned)
        if self.noise and self.steps:
            key = jax.random.key(0) if noise is None else jax.random.wrap_key_data(noise)
            tx = _with_noise(tx, self.noise, jax.random.split(jax.random.fold_in(key, 2**31), self.steps))
        adapted, probed = adapt(
            lambda part, row=None: loss_fn(params | part, row),
            self.adapted_part(params),
            tx,
            self.steps,
            inputs=inputs,
            has_aux=True,
            probe=lambda step: probe(params | step.params, step),
            first_order=self.first_order,
            remat=self.remat,
        )
        return params | adapted, probed


def blend_step_losses(losses: jax.Array, progress: jax.Array, fade: float) -> jax.Array:
    """MAML++'s loss, from those of steps 0 to the last: their mean from step 1, fading to the last alone."""
    if len(losses) == 1:
        return losses[0]
    share = jnp.maximum(1 - progress / fade, 0)
    return share * losses[1:].mean() + (1 - share) * losses[-1]
