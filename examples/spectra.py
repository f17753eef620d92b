"""Fig. A2 of ModGrad's supplement, as `spectra.png`: the spectrum of `M ⊙ G` for random 10×10 matrices."""

import numpy as np
from matplotlib.figure import Figure

from lapid_jax.spectra import moments, spectrum

random = np.random.default_rng(0)
RANKS, INDEX = np.arange(1, 11), np.arange(1, 11)
GRADIENTS = {"uniform": random.uniform(size=(2000, 10, 10)), "normal": random.normal(size=(2000, 10, 10))}


def modulated(gradients, rank, sparsity=0.0):
    """The mean spectrum under `M = U·Vᵀ`, with that share of the factors' smallest entries set to zero."""
    factors = random.normal(size=(2, len(gradients), 10, rank))
    u, v = np.where(abs(factors) < np.quantile(abs(factors), sparsity), 0, factors)
    total = spectrum(u @ v.swapaxes(1, 2) * gradients).sum(0)
    return total / total.sum()


figure = Figure(figsize=(12, 5.4), layout="constrained")
for (name, gradients), (by_rank, *of_moments, by_sparsity) in zip(
    GRADIENTS.items(), figure.subplots(2, 4), strict=True
):
    plain = spectrum(gradients).mean(0)
    ranked = np.array([modulated(gradients, rank) for rank in RANKS])
    sparse = {share: modulated(gradients, 3, share) for share in (0, 0.5, 0.7, 0.9)}
    for axis in (by_rank, by_sparsity):
        axis.plot(INDEX, plain, "k--", label="G")
        axis.set(xlabel="singular value", ylabel="share")
    by_rank.plot(INDEX, ranked[:3].T, label=[f"rank {rank}" for rank in RANKS[:3]])
    by_sparsity.plot(
        INDEX, np.transpose([*sparse.values()]), label=[f"rank 3, {s:.0%} zeros" for s in sparse]
    )
    for axis, label, values, level in zip(
        of_moments, ("mean", "variance"), moments(ranked), moments(plain), strict=True
    ):
        axis.plot(RANKS, values, "o-")
        axis.axhline(level, color="k", linestyle="--")
        axis.set(xlabel="rank of M", ylabel=f"spectrum's {label}")
        print(f"{name} G, {label}: {level:.2f}; by rank {values.round(2)}")
    by_rank.set_title(f"{name} G")
    by_rank.legend(frameon=False)
    by_sparsity.legend(frameon=False)
    assert moments(sparse[0.9])[0] < moments(ranked[0])[0] < moments(plain)[0]
figure.savefig("spectra.png", dpi=90)
