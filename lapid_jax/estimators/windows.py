"""An unroll that is spread over outer steps, a window at a time."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lapid_jax.errors import UserError
from lapid_jax.estimators.base import Unroll
from lapid_jax.settings import Setting
from lapid_jax.weights import PyTree

Window = Annotated[int, Setting("Inner steps an outer step, which must divide the horizon", low=1)]


class Place(NamedTuple):
    """Where one place of the batch stands. It takes the task that it is offered only when its own is finished."""

    task: PyTree
    inner: PyTree
    step: jax.Array
    """0 once its task is finished."""
    end: jax.Array
    """The horizon, but less for its first task, so that the places do not all start anew together."""

    def task_or(self, offered: PyTree) -> PyTree:
        """The task of this outer step."""
        return optax.tree.where(self.step == 0, offered, self.task)

    def after(self, unroll: Unroll, window: int, task: PyTree, inner: PyTree, loss: jax.Array) -> "Place":
        """One window on. A task that has diverged is given up."""
        finished = (self.step + window >= self.end) | ~jnp.isfinite(loss)
        step, end = jnp.where(finished, 0, self.step + window), jnp.where(finished, unroll.horizon, self.end)
        return Place(task, optax.tree.cast_like(inner, self.inner), step, end)


def first_place(unroll: Unroll, window: int, task: PyTree, inner: PyTree, place: jax.Array) -> Place:
    """Waiting for a task, with arrays shaped like `task` and `inner`."""
    if not unroll.horizon or unroll.horizon % window:
        raise UserError(f"the window of {window} steps must divide the horizon of {unroll.horizon}")
    end = unroll.horizon - window * (place % (unroll.horizon // window))
    return Place(task, inner, jnp.zeros([], jnp.int32), end.astype(jnp.int32))


def run_window(
    unroll: Unroll, window: int, weights: PyTree, inner: PyTree, task: PyTree, step: jax.Array
) -> tuple[PyTree, tuple[jax.Array, PyTree]]:
    """The inner state after one more window, and its loss and aux."""
    inner = optax.tree.where(step == 0, unroll.start(weights, task), inner)
    inner = unroll.advance(weights, inner, task, step, window)
    return inner, unroll.judged(weights, inner, task)
