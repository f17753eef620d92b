"""A linear classifier on groups of fixed features, each a layer of its own to the inner rule.

It starts at zero and descends on the squared error, so a layer's gains decide how much its group counts.
A support set is `(images, 1 + copies, features)`, with a label for each image that may be `UNUSED`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.linalg import solve_triangular

from lapid_jax.learners import cues
from lapid_jax.learners.adaptation import Adaptation
from lapid_jax.models.heads import unit
from lapid_jax.rules import Rule
from lapid_jax.rules.base import apply_network, init_network
from lapid_jax.weights import Params, PyTree, Weights

# Of a larger support set, this many images are compared in pairs, and this many are held in float32 at once.
_FEW = 256
_RUN = 8
# Keeps a Gram matrix definite where images repeat.
_JITTER = 1e-3
_HIDDEN = 16


class Fitted(NamedTuple):
    """A classifier for one task."""

    centre: jax.Array
    kernels: Params
    sharpness: jax.Array
    """Turns scores into logits."""


class _Span(NamedTuple):
    """A kernel that starts at zero stays in the span of the support rows, which has fewer dimensions than they do."""

    rows: jax.Array
    own: jax.Array
    """Their coordinates: the Cholesky factor of their Gram matrix."""

    def coordinates(self, others: jax.Array) -> jax.Array:
        return solve_triangular(self.own, self.rows @ others.T, lower=True).T

    def kernel(self, in_coordinates: jax.Array) -> jax.Array:
        return self.rows.T @ solve_triangular(self.own, in_coordinates, lower=True, trans="T")


class _Support(NamedTuple):
    """What is measured before the first step."""

    centre: jax.Array
    scales: Params
    """Multiply each group's features, so that the curvature of the loss is at most 1."""
    spans: dict[str, _Span]
    cues: cues.Cues
    present: jax.Array
    loss: Callable[[Params], jax.Array]


def _summed(function: Callable[..., jax.Array], shares: jax.Array, *arrays: jax.Array) -> jax.Array:
    """`function(shares, *arrays)`, which is linear in the shares, a few images at a time."""
    if (count := len(shares)) <= _FEW:
        return function(shares, *arrays)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_chunk(first: jax.Array) -> jax.Array:
        start = jnp.minimum(first, count - _FEW)  # The last chunk overlaps the one before.
        own, *rest = (jax.lax.dynamic_slice_in_dim(x, start, _FEW) for x in (shares, *arrays))
        return function(own * (start + jnp.arange(_FEW) >= first), *rest)

    return jax.lax.map(of_chunk, jnp.arange(0, count, _FEW)).sum(0)


def _sample(count: int) -> np.ndarray:
    """Runs of neighbours, since those are likely to share a class."""
    if count <= _FEW:
        return np.arange(count)
    return (np.linspace(0, count - _RUN, _FEW // _RUN).astype(int)[:, None] + np.arange(_RUN)).ravel()


def _scores(parts: Params, kernels: Params, scales: Mapping[str, jax.Array] | None = None) -> jax.Array:
    return sum((parts[name] @ kernel) * (scales[name] if scales else 1) for name, kernel in kernels.items())  # type: ignore[return-value]


def _given(rule: Rule, **extra: jax.Array) -> Rule:
    """The rule, with those extra arguments at every step."""

    def optimizer(learned: PyTree) -> optax.GradientTransformation:
        tx = optax.with_extra_args_support(rule.optimizer(learned))
        return optax.GradientTransformationExtraArgs(tx.init, functools.partial(tx.update, **extra))

    return Rule(rule.init, optimizer)


@dataclasses.dataclass(frozen=True)
class Probe:
    """Pure functions of weights `{"head", "rule"}`."""

    groups: Mapping[str, int]
    """Their widths, in the order of the features."""
    adaptation: Adaptation

    def init(self, key: jax.Array) -> Weights:
        """Fresh weights, with which all groups count alike."""
        identity_key, sharpness_key, rule_key = jax.random.split(key, 3)
        head = {
            "priors": jnp.zeros(len(self.groups)),
            "identities": 0.3 * jax.random.normal(identity_key, (cues.LEARNED, len(self.groups))),
            "sharpness": init_network(sharpness_key, cues.OF_TASK, _HIDDEN, 1),
        }
        layers = {name: jnp.zeros((width, 1)) for name, width in self.groups.items()}
        return {"head": head, "rule": self.adaptation.rule.init(rule_key, layers)}

    def _centred(self, features: jax.Array, centre: jax.Array) -> Params:
        rows = features.reshape(-1, len(centre)).astype(centre.dtype) - centre
        return dict(
            zip(self.groups, jnp.split(rows, np.cumsum([*self.groups.values()])[:-1], 1), strict=True)
        )

    def _parts(self, features: jax.Array, centre: jax.Array) -> Params:
        return {name: unit(part, 1) for name, part in self._centred(features, centre).items()}

    def _measure(self, head: PyTree, features: jax.Array, labels: jax.Array, ways: int) -> _Support:
        views, used = features.shape[1], labels >= 0
        counts = jnp.zeros(ways).at[labels].add(used)
        present = jnp.sign(counts)
        shares = used / jnp.maximum(counts[labels], 1) / present.sum()  # Each class weighs the same.
        centre = _summed(lambda share, x: share @ x.astype(share.dtype).mean(1), shares, features)

        few = _sample(len(labels))
        sample = features if len(few) == len(labels) else features[few]
        parts = self._parts(sample, centre)
        grams = {name: jnp.matmul(x, x.T, precision="highest") for name, x in parts.items()}
        distances = [jnp.sum(x * x, 1) for x in self._centred(sample[:, 0], centre).values()]
        stacked = jnp.stack(list(grams.values()))
        described = cues.describe(stacked[:, ::views, ::views], jnp.stack(distances), labels[few], counts)
        factors = jax.nn.softmax(head["priors"]) / cues.curvature(stacked, jnp.repeat(shares[few], views))
        scales = dict(zip(self.groups, jnp.sqrt(factors), strict=True))
        spans = {
            name: _Span(x, jnp.linalg.cholesky(grams[name] + _JITTER * jnp.eye(len(x))))
            for name, x in parts.items()
            if len(few) == len(labels) and len(x) < x.shape[1]
        }
        shortened = parts | {name: span.own for name, span in spans.items()}

        def loss(kernels: Params) -> jax.Array:
            def of_images(shares: jax.Array, features: jax.Array, labels: jax.Array) -> jax.Array:
                rows = shortened if spans else self._parts(features, centre)
                targets = jax.nn.one_hot(labels, ways) - present / present.sum()
                errors = _scores(rows, kernels, scales).reshape(-1, views, ways) - targets[:, None]
                return shares @ jnp.sum(errors * errors, (1, 2)) / (2 * views)

            return _summed(of_images, shares, features, labels)

        return _Support(centre, scales, spans, described, present, loss)

    def _descend(
        self,
        weights: Weights,
        support: _Support,
        probe: Callable[[Params, jax.Array], PyTree],
        damping: jax.Array | float = 1.0,
    ) -> tuple[Params, PyTree]:
        """The last kernels, and `probe(kernels, loss)` before each step."""
        start = {
            name: jnp.zeros(
                (len(support.spans[name].own) if name in support.spans else width, len(support.present))
            )
            for name, width in self.groups.items()
        }
        rule = _given(
            self.adaptation.rule, cues=jnp.vstack([support.cues.of_groups, weights["head"]["identities"]])
        )
        return dataclasses.replace(self.adaptation, rule=rule).run(
            weights["rule"],
            start,
            lambda kernels, _: (damping * support.loss(kernels), None),
            lambda kernels, step: probe(kernels, step.loss / damping),
        )

    def _sharpness(self, weights: Weights, support: _Support) -> jax.Array:
        return 10 * jnp.exp(apply_network(weights["head"]["sharpness"], support.cues.of_task)[0] / 2)

    def fit(
        self,
        weights: Weights,
        features: jax.Array,
        labels: jax.Array,
        ways: int,
        damping: jax.Array | float = 1.0,
    ) -> tuple[Fitted, jax.Array]:
        """The classifier, and the support loss before each step and after the last. `damping` scales the steps."""
        support = self._measure(weights["head"], features, labels, ways)
        found, losses = self._descend(weights, support, lambda _, loss: loss, damping)
        losses = jnp.append(losses, support.loss(found))
        # The examples' mean score as a share of its target. The rule was trained for logits, which leave it free.
        reached = jnp.maximum(
            (support.loss(optax.tree.scale(-1, found)) - losses[-1]) / (4 * losses[0]), 1e-3
        )
        kernels = {
            name: support.scales[name]
            / reached
            * (support.spans[name].kernel(x) if name in support.spans else x)
            for name, x in found.items()
        }
        # More classes than in training leave every score small, and would leave every probability so.
        scale = reached if ways <= cues.MOST else jnp.maximum(reached, 1)
        return Fitted(support.centre, kernels, scale * self._sharpness(weights, support)), losses

    def scores(self, fitted: Fitted, features: jax.Array) -> jax.Array:
        """Of a row for each query. They sum to zero, and on average an example scores `1 − 1/ways` for its class."""
        return _scores(self._parts(features, fitted.centre), fitted.kernels)

    def query_logits(
        self,
        weights: Weights,
        features: jax.Array,
        labels: jax.Array,
        queries: jax.Array,
        ways: int,
        every_step: bool,
    ) -> jax.Array:
        """What `fit` and `scores` give, after each step from 0 or after just the last, on a leading axis."""
        support = self._measure(weights["head"], features, labels, ways)
        parts = self._parts(queries, support.centre)
        parts |= {name: span.coordinates(parts[name]) for name, span in support.spans.items()}

        def logits(kernels: Params) -> jax.Array:
            scores = _scores(parts, kernels, support.scales)
            return jnp.where(support.present > 0, self._sharpness(weights, support) * scores, -1e4)

        last, earlier = self._descend(weights, support, lambda x, _: logits(x) if every_step else None)
        return jnp.concatenate([earlier, logits(last)[None]]) if every_step else logits(last)[None]
