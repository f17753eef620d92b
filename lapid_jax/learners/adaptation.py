"""The inner loop that a config asks for, on a flat dict of named parameters."""

import dataclasses
import fnmatch
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from lapid_jax import adjoints
from lapid_jax.adjoints import Adjoint
from lapid_jax.errors import UserError, some
from lapid_jax.inner_loop import InnerStep, adapt
from lapid_jax.models.heads import CONSTANTS
from lapid_jax.rules import RULES, Rule
from lapid_jax.rules.base import stepwise
from lapid_jax.settings import Change, Group, Setting, Table, setting
from lapid_jax.weights import Params, PyTree

InnerLoss = Callable[[Params, PyTree], tuple[jax.Array, PyTree]]
MultiStepLoss = Annotated[
    float,
    Setting(
        "The share of training over which every step's query loss fades out",
        low=0,
        key="train.multi_step_loss",
    ),
]


@dataclasses.dataclass(frozen=True)
class InnerLoop(Group, section="rule"):
    """The settings that hold whatever the rule."""

    name: str = setting("lapid", "The inner rule", Change.UNLEARNED, choices=RULES)
    steps: int = setting(5, "Inner steps", Change.EVALUATION, low=0, high=10_000)
    learning_rate: float = setting(
        0.01, "The inner rate, or where learned ones start", Change.UNLEARNED, low=1e-12, on_request=True
    )
    first_order: bool = setting(False, "Treat the inner gradients as constants")
    remat: str = setting(
        "auto", "Whether inner steps are recomputed", Change.FREELY, choices=("auto", "always", "never")
    )
    noise: float = setting(
        0.0, "The deviation of Gaussian noise on inner gradients", Change.EVALUATION, low=0
    )
    proximal: float = setting(
        0.0, "λ of the inner loss's pull λ/2·‖θ − θ₀‖² to the start", Change.EVALUATION, low=0
    )
    adapt: tuple[str, ...] = setting(
        ("*",), "Patterns for the weights that the inner loop changes", Change.UNLEARNED, key="model.adapt"
    )


ADJOINTS: Table[Adjoint] = Table(
    "adjoint",
    {way.__name__: way for way in (adjoints.unrolled, adjoints.mixed, adjoints.truncated, adjoints.implicit)},
)


@dataclasses.dataclass(frozen=True)
class Differentiation(Group, section="adjoint"):
    """Its own settings join this one."""

    name: str = setting("unrolled", "How the inner loop is differentiated", choices=ADJOINTS)


def _with_noise(
    tx: optax.GradientTransformation, size: float, keys: jax.Array
) -> optax.GradientTransformation:
    """`tx` on noisy gradients. The loss stays exact: a look-ahead that met the same noise would chase it."""
    inner = optax.with_extra_args_support(tx)

    def update(grads: PyTree, memory: PyTree, params: PyTree, step: jax.Array, **extra: Any) -> PyTree:
        noisy = optax.tree.add_scale(grads, size, optax.tree.random_like(keys[step], grads))
        return inner.update(noisy, memory, params, **extra | {"grad": noisy})

    return stepwise(inner.init, update)


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """A rule, the parameters that it changes, and how it is differentiated."""

    rule: Rule
    steps: int
    patterns: tuple[str, ...]
    first_order: bool
    remat: bool
    adjoint: Adjoint
    proximal: float
    noise: float
    """The standard deviation of Gaussian noise on every entry of the inner gradients."""

    @classmethod
    def from_config(cls, config: ConfigDict, large: bool = False) -> "Adaptation":
        """`large` says that keeping every step's activations would take much memory."""
        loop, rule = InnerLoop.read(config), RULES.build(config)
        if not isinstance(rule, Rule):
            raise UserError(
                f"the rule {loop.name} must return a Rule; lapid_jax.rules.fixed makes one of an optax optimizer"
            )
        remat = loop.remat == "always" or (loop.remat == "auto" and large)
        adjoint = ADJOINTS.build(config) if "adjoint" in config else adjoints.unrolled()
        if not adjoint.follows_steps and not loop.proximal:
            raise UserError(
                "adjoint.name=implicit needs a rule.proximal, or the initial weights would get no gradient"
            )
        return cls(rule, loop.steps, loop.adapt, loop.first_order, remat, adjoint, loop.proximal, loop.noise)

    def adapts(self, name: str) -> bool:
        """Whether the inner loop changes that parameter."""
        is_constant = name.startswith(f"head/{CONSTANTS}/")
        return not is_constant and any(fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns)

    def adapted_part(self, params: Params) -> Params:
        """The tree that the rule sees."""
        if not self.patterns or not all(fnmatch.filter(params, pattern) for pattern in self.patterns):
            raise UserError(f"each of model.adapt={self.patterns} must match a parameter: {some(params, 8)}")
        return {name: value for name, value in params.items() if self.adapts(name)}

    def run(
        self,
        learned: PyTree,
        params: Params,
        loss_fn: InnerLoss,
        probe: Callable[[Params, InnerStep], PyTree],
        noise: jax.Array | None = None,
        inputs: PyTree = None,
    ) -> tuple[Params, PyTree]:
        """All parameters after adapting, and `probe(all_parameters_before_the_step, step)` for each step.

        `loss_fn(params, row)` gets the step's row of `inputs`, and gives `(loss, aux)`. `noise` is key
        data for `rule.noise`: without it, every task meets the same noise.
        """
        adapted, probed = adapt(
            self._loss(params, loss_fn),
            self.adapted_part(params),
            self._optimizer(learned, noise),
            self.steps,
            inputs=inputs,
            has_aux=True,
            probe=lambda step: probe(params | step.params, step),
            first_order=self.first_order,
            remat=self.remat,
            adjoint=self.adjoint,
        )
        return params | adapted, probed

    def start(
        self, learned: PyTree, params: Params, noise: jax.Array | None = None
    ) -> tuple[Params, optax.OptState]:
        """The inner state of an `Unroll`: the adapted parameters, and the rule's state."""
        part = self.adapted_part(params)
        return part, self._optimizer(learned, noise).init(part)

    def advance(
        self,
        learned: PyTree,
        params: Params,
        loss_fn: InnerLoss,
        inner: tuple[Params, optax.OptState],
        steps: int,
        noise: jax.Array | None = None,
    ) -> tuple[Params, optax.OptState]:
        """That state after more steps. `params` are all the parameters, as they were at the start."""
        return adapt(
            self._loss(params, loss_fn),
            inner[0],
            self._optimizer(learned, noise),
            steps,
            has_aux=True,
            first_order=self.first_order,
            remat=self.remat,
            adjoint=self.adjoint,
            state=inner[1],
            return_state=True,
        )

    def _optimizer(self, learned: PyTree, noise: jax.Array | None) -> optax.GradientTransformation:
        tx = self.rule.optimizer(learned)
        if not (self.noise and self.steps):
            return tx
        key = jax.random.key(0) if noise is None else jax.random.wrap_key_data(noise)
        return _with_noise(tx, self.noise, jax.random.split(jax.random.fold_in(key, 2**31), self.steps))

    def _loss(self, params: Params, loss_fn: InnerLoss) -> Callable[..., tuple[jax.Array, PyTree]]:
        def of_part(part: Params, row: PyTree = None) -> tuple[jax.Array, PyTree]:
            loss, aux = loss_fn(params | part, row)
            if self.proximal:
                loss += self.proximal / 2 * sum(jnp.sum((part[name] - params[name]) ** 2) for name in part)
            return loss, aux

        return of_part


def blend_step_losses(losses: jax.Array, progress: jax.Array, fade: float) -> jax.Array:
    """MAML++'s loss, from those of steps 0 to the last: their mean from step 1, fading to the last alone."""
    if len(losses) == 1:
        return losses[0]
    share = jnp.maximum(1 - progress / fade, 0)
    return share * losses[1:].mean() + (1 - share) * losses[-1]
