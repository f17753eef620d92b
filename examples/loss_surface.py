"""Draws SGD, momentum and PID in one narrow valley, as `loss_surface.png`."""

import jax.numpy as jnp
import optax
from matplotlib.figure import Figure

import lapid_jax

RATE, STEPS = 0.03, 60
OPTIMIZERS = {
    "SGD": optax.sgd(RATE),
    "momentum": optax.sgd(RATE, momentum=0.9),
    "PID, kd = 25": lapid_jax.pid(RATE, kd=25.0),
}


def loss(point):
    return (point[0] ** 2 + 8 * point[1] ** 2) / 2


figure = Figure(figsize=(9, 3.2), layout="constrained")
surface, curves = figure.subplots(1, 2)
grid = jnp.meshgrid(jnp.linspace(-3.3, 2, 100), jnp.linspace(-1.1, 1.2, 100))
surface.contour(*grid, jnp.sqrt(loss(grid)), 12, colors="0.85", linewidths=0.7)
final = {}
for name, tx in OPTIMIZERS.items():
    _, path = lapid_jax.adapt(loss, jnp.array([-3.0, 1.0]), tx, STEPS, probe=lambda step: step.params)
    surface.plot(*path.T, ".-", linewidth=1, markersize=3, label=name)
    curves.semilogy(loss(path.T))
    final[name] = loss(path.T)[-10:].mean()
surface.legend(loc="upper right")
surface.set(title=f"{STEPS} steps at rate {RATE}")
curves.set(xlabel="step", ylabel="loss")
figure.savefig("loss_surface.png", dpi=110)
assert min(final, key=final.get).startswith("PID")
