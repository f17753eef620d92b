"""A problem written from nothing: find the bottom of a narrow valley, whose place is the task.

lapid train --config examples/own_problem.py
"""

import jax
import jax.numpy as jnp

from lapid_jax.extend import PROBLEMS, Adaptation, Outcome, Problem, Tasks

CURVATURES = (1.0, 3.0, 10.0)


def height(point, bottom):
    return jnp.sum(jnp.array(CURVATURES) * (point - bottom) ** 2)


def valleys(config, seen, splits):
    adaptation = Adaptation.from_config(config)

    def init(key):
        params = {"point": jnp.zeros(3)}
        return {"backbone": params, "rule": adaptation.rule.init(key, params)}

    def outputs(weights, bottom, every_step):
        def inner_loss(params, unused):
            return height(params["point"], bottom), None

        last, earlier = adaptation.run(
            weights["rule"], weights["backbone"], inner_loss, lambda p, _: p["point"]
        )
        return jnp.vstack([earlier, last["point"]]) if every_step else last["point"][None]

    def loss(weights, bottom, progress):
        final = height(outputs(weights, bottom, False)[-1], bottom)
        return final, Outcome(metric=final)

    tasks = Tasks(draw=lambda key: jax.random.normal(key, (3,)))
    return Problem(
        "height", False, dict.fromkeys(("train", "val", "test"), tasks), init, loss, outputs, height
    )


PROBLEMS["valleys"] = valleys


def get_config():
    return {"problem": "valleys", "data.name": "valleys", "train.steps": 500}
