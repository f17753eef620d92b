"""Meta-training and evaluation."""

from lapid_jax.training.evaluation import evaluate
from lapid_jax.training.loop import Interrupted
from lapid_jax.training.session import train
from lapid_jax.training.trained import export, load_trained

__all__ = ["Interrupted", "evaluate", "export", "load_trained", "train"]
