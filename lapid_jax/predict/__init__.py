"""Classify your own images from a few examples of each class."""

from lapid_jax.predict.assessment import Assessment
from lapid_jax.predict.predictor import Details, Prediction, Predictor, learn, load

__all__ = ["Assessment", "Details", "Prediction", "Predictor", "learn", "load"]
