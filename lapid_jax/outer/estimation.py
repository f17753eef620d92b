"""The meta-gradient of a batch, by the estimator that a config chooses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lapid_jax import estimators
from lapid_jax.errors import UserError
from lapid_jax.estimators import Estimate, Estimator, Unroll
from lapid_jax.outer.base import Outcome, Situation
from lapid_jax.settings import Group, Table, setting
from lapid_jax.weights import PyTree, Weights

TaskLoss = Callable[[Weights, PyTree, jax.Array], tuple[jax.Array, Outcome]]
"""`loss(weights, task, share_of_training_done)`."""
_STREAM = 4  # Apart from those of the splits and the initial weights.
_ALL = (
    estimators.exact,
    estimators.truncated,
    estimators.evolution,
    estimators.persistent,
    estimators.reptile,
)
ESTIMATORS: Table[Estimator] = Table("estimator", {estimator.__name__: estimator for estimator in _ALL})


@dataclass(frozen=True)
class Estimation(Group, section="estimator"):
    """Its own settings join this one."""

    name: str = setting("exact", "How tasks give a meta-gradient", choices=ESTIMATORS)


class MetaGradient(NamedTuple):
    """An estimator on a problem's tasks."""

    loss: TaskLoss
    estimator: Estimator = estimators.exact()
    in_parts: Unroll | None = None
    """The same loss, as an unroll."""
    seed: int = 0

    def _unroll(self, whole: Callable[[Weights], Weights], progress: jax.Array) -> Unroll:
        """The problem as a function of the meta-learned arrays."""
        if not self.estimator.looks_inside:
            return Unroll(
                0, _nothing, _nothing, lambda part, _, task: self.loss(whole(part), task, progress), True
            )
        if (unroll := self.in_parts) is None:
            raise UserError("this problem has no `unroll`, so estimator.name must be exact or evolution")
        return unroll._replace(
            start=lambda part, *rest: unroll.start(whole(part), *rest),
            advance=lambda part, *rest: unroll.advance(whole(part), *rest),
            loss=lambda part, *rest: unroll.loss(whole(part), *rest),
        )

    def init(self, learned: Weights, whole: Callable[[Weights], Weights], tasks: PyTree) -> PyTree:
        """The estimator's state, with a row for each task of a step."""
        return self.estimator.init(self._unroll(whole, jnp.zeros([])), learned, tasks)

    def estimate(self, learned: Weights, state: PyTree, now: Situation) -> tuple[Estimate, PyTree]:
        """Each device runs its own tasks, and then all have every task's state, so that any layout can resume it."""
        unroll, batch = self._unroll(now.whole, now.progress), now.batch
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), _STREAM), now.step)

        def surrogate(part: Weights, numbered: PyTree) -> tuple[jax.Array, PyTree, PyTree]:
            number, task = numbered
            own = jax.tree.map(lambda rows: rows[number], state)
            value, observed = self.estimator.surrogate(
                unroll, part, own, task, jax.random.fold_in(key, number)
            )
            return value, (observed.loss, observed.aux), observed.state

        numbered = batch._replace(tasks=(batch.numbers, batch.tasks))
        gradient, (loss, outcome), states = numbered.mean_gradient(surrogate, learned)
        return Estimate(gradient, loss, outcome), jax.tree.map(
            lambda new, old: batch.gathered(new)[: len(old)], states, state
        )


def _nothing(*arguments: PyTree) -> None:
    return None
