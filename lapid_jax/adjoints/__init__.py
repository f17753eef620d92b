"""Ways to differentiate `adapt`. None of them changes its value."""

from lapid_jax.adjoints.base import Adjoint
from lapid_jax.adjoints.checkpointed import checkpointed
from lapid_jax.adjoints.implicit import implicit
from lapid_jax.adjoints.mixed import mixed
from lapid_jax.adjoints.truncated import truncated
from lapid_jax.adjoints.unrolled import unrolled

__all__ = ["Adjoint", "checkpointed", "implicit", "mixed", "truncated", "unrolled"]
